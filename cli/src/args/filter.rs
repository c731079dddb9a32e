//! The words that choose among the cases of a check or a benchmark.

use clap::Args;

use crate::failure::{Failure, Result};

#[derive(Args)]
pub struct Filter {
    /// Take only the cases whose names contain one of these, as in `rope` or `gemm/tilewise`
    #[arg(value_name = "FILTER")]
    words: Vec<String>,
}

impl Filter {
    /// The chosen cases. A word that matches none is refused, or a typing slip would pass for success.
    pub fn select<T>(&self, mut cases: Vec<T>, name: impl Fn(&T) -> &str) -> Result<Vec<T>> {
        if let Some(word) = self.words.iter().find(|word| !cases.iter().any(|case| name(case).contains(*word))) {
            let example = cases.first().map_or("", &name);
            return Err(Failure::input(format!("no case has `{word}` in its name; names are like `{example}`")));
        }
        cases.retain(|case| self.words.is_empty() || self.words.iter().any(|word| name(case).contains(word)));
        Ok(cases)
    }
}
