//! The table of recipes, for `fp8/_ops.py`.

use fp8_core::{Product, Quantization, Recipe, Role, Scaling, Unit};

/// Each form once. The first stands for an operand that is not quantized.
struct Forms(Vec<[u32; 4]>);

/// The forms, and the recipes without groups and with them.
pub fn as_json() -> String {
    let mut forms = Forms(vec![[0; 4]]);
    let [dense, grouped] = [false, true].map(|grouped| forms.recipes(grouped));
    format!("[{:?}, {dense}, {grouped}]", forms.0)
}

impl Forms {
    /// The forward product, the input's gradient and the weight's, for each recipe that is FP8 and keeps no history.
    fn recipes(&mut self, grouped: bool) -> String {
        // No scale spans two groups of tokens.
        let token_rows = |unit: Unit| if grouped { unit.within_group() } else { unit };
        let token_columns = |unit: Unit| token_rows(unit.transposed()).transposed();
        let entry = |recipe: &Recipe| {
            let products = recipe.products();
            let [forward, input] =
                [products.forward, products.input_gradient].map(|it| self.product(it, token_rows, |unit| unit));
            let weight = self.product(products.weight_gradient, token_columns, token_columns);
            format!(r#""{recipe}": [{forward}, {input}, {weight}]"#)
        };
        let entries: Vec<_> =
            Recipe::ALL.iter().filter(|recipe| recipe.is_fp8() && !recipe.is_delayed()).map(entry).collect();
        format!("{{{}}}", entries.join(", "))
    }

    /// The number of each operand's form, and whether it may accumulate fast.
    fn product(
        &mut self,
        product: Option<Product>,
        a_unit: impl Fn(Unit) -> Unit,
        b_unit: impl Fn(Unit) -> Unit,
    ) -> String {
        let Some(Product { a, b, fast_accumulation, .. }) = product else { return "[0, 0, false]".into() };
        format!("[{}, {}, {fast_accumulation}]", self.number(a, a_unit), self.number(b, b_unit))
    }

    fn number(&mut self, quantization: Quantization, fit: impl Fn(Unit) -> Unit) -> usize {
        let Quantization { role, scaling: Scaling { unit, rule } } = quantization;
        let form = [(role == Role::E5M2).into(), fit(unit).rows, fit(unit).columns, rule.0];
        self.0.iter().position(|known| *known == form).unwrap_or_else(|| {
            self.0.push(form);
            self.0.len() - 1
        })
    }
}
