//! The grammars of random schemas against boon, in both directions.

use std::ops::Range;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::generated::{document, value_near};
use crate::judge::Judge;
use crate::model::{Grammar, tagged};

const VALUES_PER_SCHEMA: usize = 16;
const WALKS_PER_SCHEMA: usize = 4;

/// How many of each outcome a run has had, to show that it tested something.
#[derive(Debug, Default)]
struct Tally {
    allowed: usize,
    refused: usize,
    walked: usize,
}

/// Compares the grammar of each seed's schema with boon. `settings` makes the request for a schema.
fn compare(seeds: Range<u64>, has_any_order: bool, settings: impl Fn(&Value) -> Value) {
    let schema_count = seeds.clone().count();
    let mut tally = Tally::default();
    for seed in seeds {
        let rng = &mut StdRng::seed_from_u64(seed);
        let schema = document(rng);
        let judge = Judge::new(&schema);
        let mut values: Vec<Value> =
            (0..VALUES_PER_SCHEMA).map(|_| value_near(rng, &schema, &schema, 3)).collect();
        let grammar = match Grammar::try_new(settings(&schema)) {
            Ok(grammar) => grammar,
            Err(message) if message.contains("no value fits it") => {
                assert_eq!(values.iter().find(|value| judge.accepts(value)), None, "{schema}");
                continue;
            }
            Err(message) => {
                let is_count = has_any_order && message.contains("minProperties or maxProperties");
                assert!(is_count || message.contains("oneOf cannot"), "{schema}: {message}");
                continue;
            }
        };
        // A listed object keeps the order in which it is listed.
        let has_listing =
            ["\"enum\"", "\"const\""].iter().any(|it| schema.to_string().contains(it));
        for value in &mut values {
            if has_any_order && !has_listing {
                shuffle_keys(value, rng);
            }
            let text = if rng.random_bool(0.2) { format!("{value:#}") } else { value.to_string() };
            if judge.accepts(value) {
                grammar.allows(&[&text]);
                tally.allowed += 1;
            } else {
                grammar.refuses(&[&text]);
                tally.refused += 1;
            }
        }
        tally.walked += judge.judge_walks(&grammar, WALKS_PER_SCHEMA, rng);
    }
    assert!(tally.allowed.min(tally.refused).min(tally.walked) > 2 * schema_count, "{tally:?}");
}

fn shuffle_keys(value: &mut Value, rng: &mut StdRng) {
    match value {
        Value::Array(items) => {
            for item in items {
                shuffle_keys(item, rng);
            }
        }
        Value::Object(members) => {
            let mut shuffled = Vec::from_iter(std::mem::take(members));
            shuffled.shuffle(rng);
            for (key, mut member) in shuffled {
                shuffle_keys(&mut member, rng);
                members.insert(key, member);
            }
        }
        _ => {}
    }
}

#[test]
fn a_random_schema_allows_the_values_that_boon_accepts_and_no_others() {
    compare(0..700, false, |schema| json!({"json_schema": schema}));
}

#[test]
fn a_random_schema_in_any_order_allows_the_values_that_boon_accepts_and_no_others() {
    compare(1000..1400, true, |schema| {
        tagged(json!({"type": "json_schema", "json_schema": schema, "any_order": true}))
    });
}
