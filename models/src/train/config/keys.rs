//! Fields whose keys in a run's config are not written as they are held.

/// A switch that is on by default, under a key such as `no_shuffle`.
pub(super) mod negated {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(is_on: &bool, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bool(!is_on)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
        bool::deserialize(deserializer).map(|is_off| !is_off)
    }
}

pub(super) mod recipe_by_name {
    use fp8_core::Recipe;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(recipe: &Recipe, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(recipe.name())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Recipe, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
