//! What a settings file means: its native parameters, and where each came from.

use std::io::Write;

use anyhow::Result;
use runner::report::{describe_selector, describe_stage};
use sampling_engine::{Dialect, Layer, SamplingParams};

pub fn show(text: &str, dialect: Dialect, out: &mut impl Write) -> Result<()> {
    let layer = Layer::parse(text, dialect)?;
    let parsed = layer.clone().resolve()?;
    for warning in &parsed.warnings {
        writeln!(out, "warning: {warning}")?;
    }
    let (params, stages) = (&parsed.params, parsed.params.stages());
    let steps = stages.iter().map(|&stage| describe_stage(params, stage));
    let steps: Vec<String> = steps.chain(describe_selector(params)).collect();
    writeln!(
        out,
        "runs: {}",
        if steps.is_empty() { "plain sampling".to_owned() } else { steps.join(", ") }
    )?;

    // Some defaults apply only once sampling is on.
    let bare = ["", r#"{"do_sample": true}"#]
        .into_iter()
        .filter_map(|text| SamplingParams::parse(text, dialect).ok());
    let defaults =
        bare.map(|bare| serde_json::to_value(bare.params)).collect::<Result<Vec<_>, _>>()?;
    let fields = serde_json::to_value(params)?;
    let mut fields: Vec<_> =
        fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()).collect();
    // A stage's parameters are named after it, but for the penalties.
    let place = |name: &str| {
        let name =
            if name.contains("penalty") && !name.starts_with("dry") && !name.contains("length") {
                "penalties"
            } else {
                name
            };
        stages.iter().position(|stage| name.starts_with(stage.name())).unwrap_or(usize::MAX)
    };
    fields.sort_by_key(|(name, _)| place(name));
    for (name, value) in fields {
        let is_default = !layer.states(name) && defaults.iter().any(|bare| bare[name] == *value);
        let source =
            if is_default { format!("{dialect}'s default") } else { "the file".to_owned() };
        let value = match value.as_f64() {
            // A watermark's settings hold its key.
            _ if name.starts_with("watermark") && value.is_object() => "(not shown)".to_owned(),
            Some(number) if value.is_f64() && f64::from(number as f32) == number => {
                (number as f32).to_string()
            }
            _ => value.to_string(),
        };
        writeln!(out, "  {name:<28} {value:<20} {source}")?;
    }
    Ok(())
}

#[test]
fn it_names_each_source_and_hides_keys() {
    let mut out = Vec::new();
    show(
        r#"{"do_sample": true, "top_p": 0.9, "watermarking_config": {"hashing_key": 987654}}"#,
        Dialect::Hf,
        &mut out,
    )
    .unwrap();
    let text = String::from_utf8(out).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        text.contains("top_k 50 hf's default top_p 0.9 the file") && !text.contains("987654"),
        "{text}"
    );
}
