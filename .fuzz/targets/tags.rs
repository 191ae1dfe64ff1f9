//! Any structural tag is refused, or takes again what was drawn under its masks.
//!
//! An input that starts with `{` is the text of the tag. A tag is generated from any other.

#![no_main]

mod guided;
mod schemas;
mod speller;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use sampling_engine::SamplingParams;
use serde_json::{Value, json};

/// These texts start and end with each other, and with what a number can go on with.
const TEXTS: [&str; 12] =
    ["", "a", "ab", "aba", "<a>", "</a>", "<a", ".", "e", "1", " ", "<think>"];
const STYLES: [&str; 5] = ["json", "json", "qwen_xml", "glm_xml", "gemma"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if !speller::mentions_panic(bytes) {
        run(bytes);
    }
});

fn run(bytes: &[u8]) -> Option<()> {
    let text = match bytes {
        [b'{', ..] => String::from_utf8_lossy(bytes).into_owned(),
        _ => json!({"format": format(&mut Unstructured::new(bytes), 3).ok()?}).to_string(),
    };
    guided::compiled(SamplingParams::builder().structural_tag(&*text), bytes).map(drop)
}

/// Generates a format that has at most `depth` levels of other formats inside it.
fn format(input: &mut Unstructured<'_>, depth: u8) -> Result<Value> {
    let text = *input.choose(&TEXTS)?;
    Ok(match input.int_in_range(0..=if depth == 0 { 5 } else { 13 })? {
        0 => json!({"type": "const_string", "value": text}),
        1 => json!({"type": "regex", "pattern": input.choose(&["a*", "[0-9]+", "ab|a", ".?"])?}),
        2 => json!({"type": "any_text", "excludes": [text]}),
        3 => json!({"type": "any_tokens", "exclude_tokens": ["<think>"]}),
        4 => json!({"type": "json_schema", "json_schema": {"type": "number"}}),
        5 => {
            let schema = schemas::schema(input, 2)?;
            json!({"type": "json_schema", "json_schema": schema, "style": input.choose(&STYLES)?})
        }
        6 | 7 => {
            let elements = [format(input, depth - 1)?, format(input, depth - 1)?];
            json!({"type": input.choose(&["sequence", "or"])?, "elements": elements})
        }
        8 => {
            let kind = input.choose(&["optional", "star", "plus"])?;
            json!({"type": kind, "content": format(input, depth - 1)?})
        }
        9 => json!({"type": "repeat", "min": 1, "max": 12, "content": format(input, depth - 1)?}),
        10 => tag(input, text, depth)?,
        11 => {
            json!({"type": "tags_with_separator", "separator": text, "tags": [tag(input, "<a>", depth)?]})
        }
        12 => {
            let triggers = [text, input.choose(&TEXTS)?];
            let tags = [tag(input, triggers[0], depth)?, tag(input, triggers[1], depth)?];
            json!({"type": "triggered_tags", "triggers": triggers, "tags": tags})
        }
        _ => json!({"type": "dispatch", "rules": [[text, format(input, depth - 1)?]]}),
    })
}

fn tag(input: &mut Unstructured<'_>, begin: &str, depth: u8) -> Result<Value> {
    let content = format(input, depth - 1)?;
    Ok(json!({"type": "tag", "begin": begin, "content": content, "end": input.choose(&TEXTS)?}))
}
