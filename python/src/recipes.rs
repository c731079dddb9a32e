//! The table of recipes, for `fp8/_ops.py`.

use fp8_core::{Product, Quantization, Recipe, Role, ScaleRule, Scaling};

/// The rule in a spec whose scales are free, unless the device applies them and so needs powers of two. Tracing has no
/// device to ask.
pub const BY_DEVICE: ScaleRule = ScaleRule(0);

/// Each spec once. The first stands for an operand that is not quantized.
struct Specs(Vec<[u32; 4]>);

/// The specs, and the recipes without groups and with them.
pub fn as_json() -> String {
    let mut specs = Specs(vec![[0; 4]]);
    let [dense, grouped] = [false, true].map(|grouped| specs.recipes(grouped));
    format!("[{:?}, {dense}, {grouped}]", specs.0)
}

impl Specs {
    /// The forward GEMM, the input's gradient and the weight's, for each recipe that is FP8 and keeps no history.
    fn recipes(&mut self, grouped: bool) -> String {
        let entry = |recipe: &Recipe| {
            let mut gemms = if grouped { recipe.products().grouped() } else { recipe.products() };
            if let Some(forward) = &mut gemms.forward
                && recipe.products_with_free_scales() != recipe.products()
            {
                forward.a.scaling.rule = BY_DEVICE;
            }
            let [forward, input, weight] =
                [gemms.forward, gemms.input_gradient, gemms.weight_gradient].map(|gemm| self.matmul(gemm));
            format!(r#""{recipe}": [{forward}, {input}, {weight}]"#)
        };
        let entries: Vec<_> =
            Recipe::ALL.iter().filter(|recipe| recipe.is_fp8() && !recipe.is_delayed()).map(entry).collect();
        format!("{{{}}}", entries.join(", "))
    }

    /// The number of each operand's spec, and whether it may accumulate fast.
    fn matmul(&mut self, matmul: Option<Product>) -> String {
        let Some(Product { a, b, fast_accumulation, .. }) = matmul else { return "[0, 0, false]".into() };
        format!("[{}, {}, {fast_accumulation}]", self.number(a), self.number(b))
    }

    fn number(&mut self, quantization: Quantization) -> usize {
        let Quantization { role, scaling: Scaling { unit, rule } } = quantization;
        let spec = [(role == Role::E5M2).into(), unit.rows, unit.columns, rule.0];
        self.0.iter().position(|known| *known == spec).unwrap_or_else(|| {
            self.0.push(spec);
            self.0.len() - 1
        })
    }
}
