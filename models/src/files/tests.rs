//! Files that claim what they should not.

use std::fs;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::reader::{Checkpoint, shard_names};
use super::{WEIGHTS, WEIGHTS_INDEX, seeded};
use crate::ModelConfig;

/// Spread evenly over the orders of magnitude.
fn size() -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..64).prop_map(|(bits, shift)| bits >> shift)
}

/// All the values of the tensor `a`, in a file with eight bytes of data.
fn read(length: Option<u64>, header: &[u8]) -> crate::Result<Vec<f32>> {
    let folder = tempfile::tempdir().unwrap();
    let length = length.unwrap_or(header.len() as u64).to_le_bytes();
    fs::write(folder.path().join(WEIGHTS), [&length, header, &[0; 8]].concat()).unwrap();
    Checkpoint::open(folder.path())?.vector("a")
}

fn header(shape: &[u64], offsets: [u64; 2]) -> Vec<u8> {
    json!({"a": {"dtype": "F32", "shape": shape, "data_offsets": offsets}}).to_string().into_bytes()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_safetensors_header_is_believed_only_as_far_as_the_file_goes(a in size(), b in size(), c in size()) {
        let whole = header(&[2], [0, 8]);
        prop_assert_eq!(read(Some(a), &whole).is_ok(), a == whole.len() as u64);
        prop_assert_eq!(read(None, &header(&[a], [0, a.wrapping_mul(4)])).is_ok(), a == 2);
        prop_assert_eq!(read(None, &header(&[2], [b, b.wrapping_add(8)])).is_ok(), b == 0);
        prop_assert!(read(None, &header(&[a, b], [0, c])).is_err());
    }

    #[test]
    fn a_damaged_safetensors_header_gives_the_values_or_an_error(at: prop::sample::Index, byte: u8) {
        let mut header = header(&[2], [0, 8]);
        *at.get_mut(&mut header) = byte;
        prop_assert!(read(None, &header).map_or(true, |values| values == [0.0; 2]));
    }

    #[test]
    fn an_index_names_only_files_beside_it(name in r"(\.|\.\.|/|\\|:|~|a|\x00){0,4}") {
        let folder = tempfile::tempdir().unwrap();
        let index = folder.path().join(WEIGHTS_INDEX);
        fs::write(&index, json!({"weight_map": {"a": name}}).to_string()).unwrap();
        for path in shard_names(&index).into_iter().flatten().map(|name| folder.path().join(name)) {
            prop_assert!(path.parent() == Some(folder.path()) && path.file_name() == Some(name.as_ref()));
        }
    }

    #[test]
    fn any_size_in_a_config_is_refused_by_its_key_or_can_be_counted(key: prop::sample::Index, size in size()) {
        let mut keys = json!({
            "model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16,
            "num_key_value_heads": 1, "num_hidden_layers": 2, "vocab_size": 256, "max_position_embeddings": 64,
        });
        let keys = keys.as_object_mut().unwrap();
        let key = key.get(&keys.keys().skip(1).cloned().collect::<Vec<_>>()).clone();
        keys[&key] = Value::from(size);
        match ModelConfig::parse(keys.clone()) {
            Ok(config) => prop_assert!(size <= 1 << 24 && config.parameters() < 1 << 40),
            Err(error) => prop_assert!(error.to_string().contains(&key), "{error}"),
        }
    }
}
