//! The prompts, from the flags and from stdin.

use std::io::{self, BufRead, BufReader, IsTerminal};
use std::sync::mpsc;
use std::time::Duration;

/// How long a pipe beside `--prompt` can take to send its first byte. A program that starts this one often leaves it an
/// open stdin to which nothing is ever written.
const PATIENCE: Duration = Duration::from_secs(3);

/// Standard input, or what stands in for it.
pub struct Input {
    pub reader: Box<dyn BufRead + Send>,
    pub is_terminal: bool,
}

impl Input {
    pub fn stdin() -> Self {
        Self {
            reader: Box::new(BufReader::new(io::stdin())),
            is_terminal: io::stdin().is_terminal(),
        }
    }

    /// The prompts of each batch, of which the flags have `given` some. Only a chat has more than one batch.
    pub fn batches(
        mut self,
        given: Vec<String>,
        is_chat: bool,
    ) -> Box<dyn Iterator<Item = io::Result<Vec<String>>>> {
        if !is_chat {
            return Box::new([self.one_batch(given)].into_iter());
        }
        let typed = std::iter::from_fn(move || self.next_turn().transpose());
        Box::new(given.into_iter().map(Ok).chain(typed).map(|turn| Ok(vec![turn?])))
    }

    /// The next line that is not blank, or `None` at the end of the input.
    fn next_turn(&mut self) -> io::Result<Option<String>> {
        loop {
            if self.is_terminal {
                eprint!("> ");
            }
            let mut line = String::new();
            if self.reader.read_line(&mut line)? == 0 {
                return Ok(None);
            }
            if !trimmed(&line).trim().is_empty() {
                return Ok(Some(trimmed(&line).to_owned()));
            }
        }
    }

    fn one_batch(self, given: Vec<String>) -> io::Result<Vec<String>> {
        if given.is_empty() {
            if self.is_terminal {
                eprintln!("note: reading the prompt from stdin, up to Ctrl-D");
            }
            return Ok(vec![trimmed(&io::read_to_string(self.reader)?).to_owned()]);
        }
        let piped = if self.is_terminal { String::new() } else { self.piped_text()? };
        match trimmed(&piped) {
            "" => Ok(given),
            piped => Ok(given.iter().map(|prompt| format!("{prompt}\n\n{piped}")).collect()),
        }
    }

    /// All of the input, unless it stays silent for too long.
    fn piped_text(mut self) -> io::Result<String> {
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || {
            let started = self.reader.fill_buf().map(drop);
            sender.send(started.map(|()| self.reader)).ok()
        });
        let Ok(reader) = receiver.recv_timeout(PATIENCE) else {
            eprintln!(
                "warning: stdin has sent nothing in {PATIENCE:?}, so it is not read; without --prompt it is waited for"
            );
            return Ok(String::new());
        };
        io::read_to_string(reader?)
    }
}

/// As in a shell's `$(…)`, the last line's ending is no part of a text. Nor is a byte order mark.
fn trimmed(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n'])
}
