//! The serde form of [`SamplingParams`]: the native dialect.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::SamplingParams;
use crate::dialect::native;
use crate::value::Value;

impl Serialize for SamplingParams {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let value = self.to_value();
        if serializer.is_human_readable() {
            return value.serialize(serializer);
        }
        // Compact formats know fields by position, so a new field would spoil stored data.
        serializer.serialize_str(&serde_json::to_string(&value).map_err(ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for SamplingParams {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = if deserializer.is_human_readable() {
            Value::deserialize(deserializer)?
        } else {
            Value::Text(String::deserialize(deserializer)?)
        };
        // Inside a tagged enum, serde reports even a compact format as human-readable.
        let value = match value {
            Value::Text(json) => serde_json::from_str(&json).map_err(de::Error::custom)?,
            map => map,
        };
        let params = value.into_settings().and_then(|settings| native::read(&settings));
        params.map_err(de::Error::custom)
    }
}
