//! The `boon` crate as an independent judge of which values fit a schema.

use boon::{Compiler, SchemaIndex, Schemas};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::Value;

use crate::model::Grammar;

pub struct Judge {
    schema: Value,
    compiled: Schemas,
    root: SchemaIndex,
}

impl Judge {
    pub fn new(schema: &Value) -> Self {
        const ADDRESS: &str = "urn:test:schema";
        let mut compiler = Compiler::new();
        compiler.enable_format_assertions();
        compiler.add_resource(ADDRESS, schema.clone()).unwrap();
        let mut compiled = Schemas::new();
        let root = compiler.compile(ADDRESS, &mut compiled).unwrap();
        Self { schema: schema.clone(), compiled, root }
    }

    pub fn accepts(&self, value: &Value) -> bool {
        self.compiled.validate(value, self.root).is_ok()
    }

    /// Walks the grammar `count` times, and asserts that each output is JSON that fits. Returns how many were judged.
    pub fn judge_walks(&self, grammar: &Grammar, count: usize, rng: &mut StdRng) -> usize {
        let mut judged_count = 0;
        for text in (0..count).filter_map(|_| grammar.walk(rng)) {
            let value: Value = serde_json::from_str(&text)
                .unwrap_or_else(|error| panic!("{} allows {text:?}: {error}", self.schema));
            if !has_long_number(&text) && key_count(&value) == written_key_count(&text) {
                assert!(self.accepts(&value), "{} allows {text:?}", self.schema);
                judged_count += 1;
            }
        }
        judged_count
    }
}

/// Compiles a schema, and asserts that random walks of its masks end, with values that fit it.
#[track_caller]
pub fn walked(schema: Value) -> Grammar {
    let grammar = Grammar::of_schema(schema.clone());
    let judged_count = Judge::new(&schema).judge_walks(&grammar, 12, &mut StdRng::seed_from_u64(1));
    assert!(judged_count > 0, "no walk of {schema} could be judged");
    grammar
}

/// Whether a text has more digits in a row than boon, which computes in f64, can judge.
fn has_long_number(text: &str) -> bool {
    text.split(|character: char| !character.is_ascii_digit() && character != '.')
        .any(|run| run.len() > 15)
}

/// The number of keys in a value. It is less than in the text if a key that the schema does not name came twice, which
/// no grammar can prevent, and which a parsed value no longer shows.
fn key_count(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.iter().map(key_count).sum(),
        Value::Object(members) => members.len() + members.values().map(key_count).sum::<usize>(),
        _ => 0,
    }
}

/// The number of keys in a text of JSON, which is that of the colons outside its strings.
fn written_key_count(text: &str) -> usize {
    let unescaped = text.replace(r"\\", "").replace(r#"\""#, "");
    unescaped.split('"').step_by(2).map(|outside| outside.matches(':').count()).sum()
}
