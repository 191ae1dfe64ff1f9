//! The loops of `generate` and `sharded`: a request for each prompt, and then steps until all have ended.

use std::io::Write;

use anyhow::Result;
use sampling_engine::{Group, ParamsError, Parsed, SamplingParams, Seed};

use crate::flags::PromptFlags;
use crate::model::Model;
use crate::printer::TextPrinter;
use crate::serving::Request;

/// A request for each prompt. They share the first one's seed, so that one number repeats the whole run.
/// The sampler's own warnings are added to those of `parsed`.
pub fn requests(
    flags: &PromptFlags,
    encode: impl Fn(&str) -> Result<Vec<u32>>,
    parsed: &mut Parsed,
    mut group: impl FnMut(&SamplingParams, &[u32]) -> Result<Group, ParamsError>,
) -> Result<Vec<Request>> {
    let request = |prompt: &String| {
        let prompt = encode(prompt)?;
        let request = Request::of(group(&parsed.params, &prompt)?);
        parsed.params.seed = Some(Seed::Fixed(request.seed));
        for warning in request.warnings() {
            if !parsed.warnings.contains(warning) {
                parsed.warnings.push(warning.clone());
            }
        }
        Ok(request)
    };
    flags.prompt.iter().map(request).collect()
}

/// Takes steps until every request has ended or has been interrupted, and writes their text as it comes, or their JSON at the end.
pub fn answer(
    model: &Model,
    flags: &PromptFlags,
    requests: &mut [Request],
    out: &mut impl Write,
    mut step: impl FnMut(&mut [Request]) -> Result<()>,
) -> Result<()> {
    let mut printer = TextPrinter::new(&flags.prompt, model);
    while requests.iter().any(Request::is_running) {
        step(requests)?;
        if !flags.json {
            printer.print_new_text(requests, out)?;
        }
    }
    for request in requests.iter().filter(|_| flags.json) {
        writeln!(out, "{}", crate::answer::to_json(request))?;
    }
    Ok(())
}
