//! The flags that say how data is read, and cut into windows.

use clap::Args;
use fp8_models::{Corpus, Progress, Settings, Source};

use crate::console::Console;
use crate::failure::Result;

/// The tokens of a document, on average, for a benchmark or a plan, which have no data to tell.
const TYPICAL_DOCUMENT: usize = 512;

#[derive(Args, Clone)]
pub struct RecordArgs {
    /// The field of JSON Lines, or the column of Parquet, that holds the text, or the messages of a chat
    #[arg(long, value_name = "NAME", default_value = Corpus::FIELD)]
    pub field: String,
}

#[derive(Args, Clone)]
pub struct WindowArgs {
    /// Tokens in a window [default: 512, or the model's context if that is less]
    #[arg(long, value_name = "N")]
    pub seq_len: Option<usize>,
    /// Windows that the device takes at once [default: 2048 tokens' worth, from 1 to 4]
    #[arg(long, value_name = "N")]
    pub batch: Option<usize>,
    /// Stop attention at the end of each document of text, as is always done for chats
    #[arg(long)]
    pub doc_mask: bool,
}

impl WindowArgs {
    pub fn mask(&self, corpus: Corpus, console: &mut Console) -> Result<Corpus> {
        let corpus = if self.doc_mask { corpus.mask_documents()? } else { corpus };
        if corpus.documents_per_window() == 1 {
            console.note("--doc-mask finds no window with two documents; a file of text or of ids is one");
        }
        Ok(corpus)
    }

    pub fn settings(&self, source: &Source, console: &mut Console) -> Result<Settings> {
        let mut settings = Settings::new(source.config(), self.seq_len);
        settings.batch = self.batch.unwrap_or(settings.batch);
        settings.documents = if self.doc_mask { settings.seq_len.div_ceil(TYPICAL_DOCUMENT) } else { 0 };
        settings.check()?;
        let (seq_len, context) = (settings.seq_len, source.config().context());
        if source.is_pretrained() && seq_len > context {
            console.note(&format!("--seq-len {seq_len} is beyond the model's context of {context}"));
        }
        Ok(settings)
    }
}
