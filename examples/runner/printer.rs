//! Answers as text for people.

use std::io::{self, Write};

use sampling_engine::{Logprobs, Vocabulary};

use crate::model::Model;
use crate::serving::Request;

/// Streams one answer at a time. The others go on meanwhile, and catch up when their turn comes.
pub struct TextPrinter<'a> {
    prompts: &'a [String],
    model: &'a Model,
    current: usize,
    /// How much of the current answer is out; `None` before its heading.
    printed: Option<usize>,
}

impl<'a> TextPrinter<'a> {
    /// There is a request for each of `prompts`.
    pub fn new(prompts: &'a [String], model: &'a Model) -> Self {
        Self { prompts, model, current: 0, printed: None }
    }

    /// Prints what has come since the last call.
    pub fn print_new_text(&mut self, requests: &[Request], out: &mut impl Write) -> io::Result<()> {
        while let Some(request) = requests.get(self.current) {
            if self.printed.is_none() && self.prompts.len() > 1 {
                let gap = if self.current > 0 { "\n" } else { "" };
                writeln!(out, "{gap}> {}", self.prompts[self.current])?;
            }
            let text = &request.streamed;
            write!(out, "{}", &text[self.printed.replace(text.len()).unwrap_or(0)..])?;
            if request.is_running() {
                break;
            }
            self.print_rest(request, out)?;
            self.current += 1;
            self.printed = None;
        }
        out.flush()
    }

    /// Everything but the streamed text.
    fn print_rest(&self, request: &Request, out: &mut impl Write) -> io::Result<()> {
        if request.group.can_stream() {
            writeln!(out)?;
        }
        for (completion, number) in request.group.completions().iter().zip(1..) {
            if number > 1 || !request.group.can_stream() {
                let score = completion.score().map(|score| format!(", score {score:.4}"));
                writeln!(out, "--- completion {number}{}", score.unwrap_or_default())?;
                writeln!(out, "{}", completion.sequence().text())?;
            }
            completion
                .logprobs()
                .try_for_each(|logprobs| print_logprobs(self.model, logprobs, out))?;
        }
        if let Some(scored) = &request.prompt_logprobs {
            writeln!(out, "--- prompt")?;
            scored.iter().try_for_each(|logprobs| print_logprobs(self.model, logprobs, out))?;
        }
        Ok(())
    }
}

/// One token's line.
pub fn print_logprobs(model: &Model, logprobs: &Logprobs, out: &mut impl Write) -> io::Result<()> {
    let quoted = |id: u32| {
        format!(
            "{:?}",
            String::from_utf8_lossy(model.vocabulary.token_bytes(id).unwrap_or_default())
        )
    };
    write!(
        out,
        "{:<16} {:>8.3}  rank {:<5}",
        quoted(logprobs.token),
        logprobs.logprob,
        logprobs.rank
    )?;
    for &(id, value) in logprobs.top.iter().chain(&logprobs.named) {
        write!(out, "  {} {value:.3}", quoted(id))?;
    }
    writeln!(out)
}
