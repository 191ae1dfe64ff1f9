//! Ranges and multiples. Most cases are judged by arithmetic on integers, since boon computes in f64.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::judge::walked;
use crate::model::{Grammar, refusal};

/// Writes a count of thousandths as a decimal number with no trailing zero.
fn decimal(thousandths: i64) -> String {
    let sign = if thousandths < 0 { "-" } else { "" };
    let text = format!("{sign}{}.{:03}", thousandths.abs() / 1000, thousandths.abs() % 1000);
    text.trim_end_matches('0').trim_end_matches('.').into()
}

#[test]
fn a_random_range_with_a_random_step_holds_exactly_its_numbers() {
    const STEPS: [i64; 16] =
        [1, 10, 25, 70, 100, 125, 150, 300, 500, 1500, 2000, 3000, 7000, 25_000, 60_000, 100_000];
    let rng = &mut StdRng::seed_from_u64(3);
    let number = |thousandths: i64| decimal(thousandths).parse::<Value>().unwrap();
    for _ in 0..500 {
        let mut count =
            || rng.random_range(-120..=120) * [0, 1, 10, 100, 1000, 1000].choose(rng).unwrap();
        let mut ends: [i64; 2] = [count(), count()];
        ends.sort_unstable();
        let is_whole = rng.random_bool(0.3);
        let mut schema = json!({"type": if is_whole { "integer" } else { "number" }});
        let mut step = 1;
        if rng.random_bool(0.6) {
            step = *STEPS.choose(rng).unwrap();
            schema["multipleOf"] = number(step);
        }
        let mut range = [-1_000_000, 1_000_000];
        let keywords = [["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"]];
        for (side, inwards) in [1, -1].into_iter().enumerate() {
            // The third case leaves this side open.
            let case = rng.random_range(0..3);
            if let Some(keyword) = keywords[side].get(case) {
                schema[keyword] = number(ends[side]);
                range[side] = ends[side] + inwards * case as i64;
            }
        }
        let fits = |it: i64| {
            (range[0]..=range[1]).contains(&it) && it % step == 0 && (!is_whole || it % 1000 == 0)
        };
        let grammar = match Grammar::try_new(json!({"json_schema": schema})) {
            Ok(grammar) => grammar,
            Err(message) => {
                assert!(!(range[0]..=range[1]).any(fits), "{schema}: {message}");
                continue;
            }
        };
        for centre in [ends[0], ends[1], 0] {
            for unit in [1, 100, 1000, step] {
                for near in (-1..=1).map(|offset| (centre / unit + offset) * unit) {
                    let text = decimal(near);
                    assert_eq!(grammar.takes(&text), fits(near), "{schema}: {text}");
                }
            }
        }
        for text in (0..3).filter_map(|_| grammar.walk(rng)) {
            let thousandths = text.parse::<f64>().unwrap() * 1000.0;
            if thousandths.abs() < 1e6
                && text.split('.').nth(1).is_none_or(|it| it.len() <= 3)
                && !text.contains(['e', 'E'])
            {
                assert!(fits(thousandths.round() as i64), "{schema} allows {text}");
            }
        }
    }
}

#[test]
fn a_number_is_written_as_json_has_it() {
    walked(json!({"type": "number"}))
        .allows(&["0", "-0", "-0.0", "10.250", "1e5", "1.5E-07", "-2e+300"])
        .refuses(&["01", "+1", ".5", "1.", "1e", "-", "NaN", "1e400"]);
    walked(json!({"type": "integer"})).allows(&["0", "-12"]).refuses(&["1.5", "007", "1e-1"]);
}

#[test]
fn the_limits_of_the_64_bit_integers_are_exact() {
    Grammar::of_schema(json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}))
        .allows(&["-9223372036854775808", "9223372036854775807", "0"])
        .refuses(&["-9223372036854775809", "9223372036854775808"]);
    Grammar::of_schema(
        json!({"type": "integer", "exclusiveMinimum": u64::MAX - 2, "exclusiveMaximum": u64::MAX}),
    )
    .allows(&["18446744073709551614"])
    .refuses(&["18446744073709551613", "18446744073709551615"]);
    let empty = json!({"type": "integer", "minimum": u64::MAX, "maximum": u64::MAX - 1});
    assert!(refusal(json!({"json_schema": empty})).contains("no value fits"));
}

#[test]
fn the_limits_of_an_f64_can_be_bounds() {
    walked(json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX}))
        .allows(&["-1.5", "0"]);
    walked(json!({"type": "number", "minimum": 5e-324})).allows(&["0.001"]).refuses(&["0", "0.0"]);
}

#[test]
fn a_number_above_zero_cannot_be_written_so_that_it_is_read_as_zero() {
    walked(json!({"type": "number", "exclusiveMinimum": 0}))
        .allows(&["1e-300", "0.01"])
        .refuses(&["0", "-0", "0.00", "0e5", "1e-999"]);
}

#[test]
fn the_exclusive_switches_of_draft_4_are_read() {
    Grammar::of_schema(json!({"type": "integer", "minimum": 1, "exclusiveMinimum": true, "maximum": 3, "exclusiveMaximum": false}))
        .allows(&["2", "3"])
        .refuses(&["1", "4"]);
}

#[test]
fn several_steps_apply_together() {
    walked(json!({"type": "number", "allOf": [{"multipleOf": 1.5}, {"multipleOf": 2}]}))
        .allows(&["6", "-12", "0"])
        .refuses(&["3", "4", "4.5"]);
}

#[test]
fn very_fine_and_very_coarse_decimal_steps_are_enforced() {
    Grammar::of_schema(json!({"type": "number", "multipleOf": 1e-8}))
        .allows(&["0.00000001", "3", "2.50"])
        .refuses(&["0.000000015"]);
    Grammar::of_schema(json!({"type": "integer", "multipleOf": 5_000_000}))
        .allows(&["0", "15000000"])
        .refuses(&["1000000", "500000"]);
}

#[test]
fn a_step_can_stand_beside_the_widest_bounds() {
    for (lowest, highest) in [
        (json!(1 - (1i64 << 53)), json!((1i64 << 53) - 1)),
        (json!(i64::MIN), json!(u64::MAX)),
        (json!(f64::MIN), json!(f64::MAX)),
    ] {
        for (kind, step) in [("integer", 5.0), ("integer", 3.0), ("number", 1.5)] {
            Grammar::of_schema(
                json!({"type": kind, "minimum": lowest, "maximum": highest, "multipleOf": step}),
            )
            .allows(&["15", "-150000000"])
            .refuses(&["7", "-1"]);
        }
    }
}

#[test]
fn a_listed_number_is_the_same_with_and_without_a_fraction() {
    walked(json!({"enum": [1.0, 2.5, 1e-7]}))
        .allows(&["1", "1.0", "2.5", "1e-7", "0.0000001"])
        .refuses(&["2"]);
    walked(json!({"const": [1], "enum": [[1.0], [2]]})).allows(&["[1]"]).refuses(&["[2]"]);
    Grammar::of_schema(json!({"enum": [0.3, 0.35], "multipleOf": 0.1}))
        .allows(&["0.3"])
        .refuses(&["0.35"]);
}
