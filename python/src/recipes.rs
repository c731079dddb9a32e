//! The table of recipes, for `fp8/_layers.py`.

use fp8_core::{Product, Quantization, Recipe, Role, Scaling, Unit};

/// The forward product, the input's gradient and the weight's, for each recipe that is FP8 and keeps no history.
pub fn as_json(grouped: bool) -> String {
    // No scale spans two groups of tokens.
    let token_rows = |unit: Unit| if grouped { unit.within_group() } else { unit };
    let token_columns = |unit: Unit| token_rows(unit.transposed()).transposed();
    let entry = |recipe: &Recipe| {
        let products = recipe.products();
        let [forward, input] =
            [products.forward, products.input_gradient].map(|it| product(it, token_rows, |unit| unit));
        format!(
            r#""{recipe}": [{forward}, {input}, {}]"#,
            product(products.weight_gradient, token_columns, token_columns)
        )
    };
    let entries: Vec<_> =
        Recipe::ALL.iter().filter(|recipe| recipe.is_fp8() && !recipe.is_delayed()).map(entry).collect();
    format!("{{{}}}", entries.join(", "))
}

/// The form of each operand, and whether it may accumulate fast.
fn product(product: Option<Product>, a_unit: impl Fn(Unit) -> Unit, b_unit: impl Fn(Unit) -> Unit) -> String {
    let Some(Product { a, b, fast_accumulation, .. }) = product else { return "[[], [], false]".into() };
    format!("[{:?}, {:?}, {fast_accumulation}]", form(a, a_unit), form(b, b_unit))
}

fn form(Quantization { role, scaling: Scaling { unit, rule } }: Quantization, fit: impl Fn(Unit) -> Unit) -> [u32; 4] {
    [(role == Role::E5M2).into(), fit(unit).rows, fit(unit).columns, rule.0]
}
