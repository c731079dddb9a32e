//! Llama3, its optimizer, data, checkpoints and trainer, on any fp8 backend.
