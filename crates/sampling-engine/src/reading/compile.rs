//! Compiling markers and the templates of a format to the steps of a program.

use super::program::{Step, StepId};
use crate::tools::format::Declaration;
use crate::tools::notation::Notation;
use crate::tools::template::Part;
use crate::vocabulary::TokenTable;
use crate::vocabulary::marker::Marker;

/// The most bytes of white space at one place in the markup of a call, so that a model cannot loop in it.
const LONGEST_SPACE: usize = 32;

/// Builds a program.
#[derive(Default)]
pub(super) struct Builder {
    pub(super) steps: Vec<Step>,
}

/// The compiled calls of a format.
pub(super) struct CompiledCalls {
    /// The first step of each way to begin the calls.
    pub(super) starts: Vec<StepId>,
    /// The text that each of those ways begins with. The list is empty if calls can only be at the start.
    pub(super) first_texts: Vec<String>,
    pub(super) notation: Notation,
}

impl Builder {
    /// Appends `steps`, and returns the index of the first.
    pub(super) fn add(&mut self, steps: impl IntoIterator<Item = Step>) -> StepId {
        let first = self.steps.len();
        self.steps.extend(steps);
        first
    }

    /// Appends the steps that take `marker` and are then done, and returns the first.
    pub(super) fn marker(&mut self, marker: &Marker) -> StepId {
        self.add(marker.symbols().iter().map(|&symbol| Step::Take(symbol)).chain([Step::Done]))
    }

    /// Appends the calls of a format. An error says what the format must be.
    pub(super) fn calls(
        &mut self,
        format: &Declaration,
        table: &TokenTable,
    ) -> Result<CompiledCalls, &'static str> {
        let mut calls = format.calls.clone();
        let mut closing = None;
        for call in &mut calls {
            check_call(call)?;
            if format.arguments.needs_closing() {
                let own = take_closing(call)
                    .ok_or("one in which a fixed text follows tagged arguments")?;
                if *closing.get_or_insert_with(|| own.clone()) != own {
                    return Err(
                        "one in which the same text follows the arguments in every template",
                    );
                }
            }
            if !format.is_only_at_start {
                commit_after_first_word(call);
            }
        }
        let notation = format.arguments.compile(&closing.unwrap_or_default(), table)?;

        let mut compiled = CompiledCalls { starts: Vec::new(), first_texts: Vec::new(), notation };
        for (opening, closing) in &format.enclosures {
            if [opening, closing, &format.separator].into_iter().flatten().any(is_part_of_call) {
                return Err("one with no name, arguments or id outside its calls");
            }
            let mut opening = opening.clone();
            if !format.is_only_at_start {
                commit_after_first_word(&mut opening);
                // A call in the middle of a text has to be found by a fixed text.
                for first in
                    if opening.is_empty() { &calls[..] } else { std::slice::from_ref(&opening) }
                {
                    let Some(Part::Text(text)) = first.first() else {
                        return Err(
                            "one whose calls start with a fixed text, or are only at the start",
                        );
                    };
                    compiled.first_texts.push(text.clone());
                }
            }
            compiled.starts.push(self.section(&opening, &calls, &format.separator, closing, table));
        }
        Ok(compiled)
    }

    /// Appends one or more calls with a separator between them, inside an opening and a closing. Returns the first step.
    fn section(
        &mut self,
        opening: &[Part],
        calls: &[Vec<Part>],
        separator: &[Part],
        closing: &[Part],
        table: &TokenTable,
    ) -> StepId {
        // A fork's targets come after it, so each fork is filled in once they are known.
        let unknown = || Step::Fork(Vec::new());
        let start = self.parts(opening, table);
        let to_any_call = self.add([unknown()]);

        let separator_start = self.parts(separator, table);
        self.add([Step::Fork(vec![to_any_call])]);
        let call_end = self.add([Step::CallEnd, Step::Fork(vec![separator_start])]);
        self.parts(closing, table);
        self.add([Step::Done]);

        let mut call_starts = Vec::new();
        for call in calls {
            call_starts.push(self.parts(call, table));
            self.add([Step::Fork(vec![call_end])]);
        }
        self.steps[to_any_call] = Step::Fork(call_starts);
        start
    }

    fn parts(&mut self, parts: &[Part], table: &TokenTable) -> StepId {
        let first = self.steps.len();
        for part in parts {
            match part {
                Part::Text(text) => {
                    let marker = Marker::with_special_tokens(text, table);
                    self.steps.extend(marker.symbols().iter().map(|&symbol| Step::Take(symbol)));
                }
                Part::Space => self.steps.push(Step::Space(LONGEST_SPACE)),
                Part::Run(run) => self.steps.push(Step::Run(*run)),
                Part::Name => self.steps.push(Step::Name),
                Part::Arguments => self.steps.push(Step::Arguments),
                Part::IdStart => self.steps.push(Step::IdStart),
                Part::IdEnd => self.steps.push(Step::IdEnd),
                Part::Commit => self.steps.push(Step::Commit),
            }
        }
        first
    }
}

fn is_part_of_call(part: &Part) -> bool {
    matches!(part, Part::Name | Part::Arguments | Part::IdStart | Part::IdEnd)
}

/// Checks that a call has its name and then its arguments, and at most one id, which does not hold the arguments.
fn check_call(call: &[Part]) -> Result<(), &'static str> {
    use Part::{Arguments, IdEnd, IdStart, Name};
    let placeholders: Vec<&Part> = call.iter().filter(|part| is_part_of_call(part)).collect();
    match placeholders[..] {
        [Name, Arguments]
        | [IdStart, IdEnd, Name, Arguments]
        | [IdStart, Name, IdEnd, Arguments]
        | [Name, IdStart, IdEnd, Arguments]
        | [Name, Arguments, IdStart, IdEnd] => {}
        _ if !call.contains(&Name) => return Err("one with {name} in each template of a call"),
        _ if !call.contains(&Arguments) => {
            return Err("one with {arguments} in each template of a call");
        }
        _ if call.contains(&IdStart) || call.contains(&IdEnd) => {
            return Err(
                "one whose calls have one {id} with its {/id}, not around the arguments, which follow the name",
            );
        }
        _ => return Err("one whose calls each have {name} and then {arguments}, once each"),
    }
    if call.first() == Some(&Part::Commit) {
        return Err("one with a text before the place where it commits the model to a call");
    }
    Ok(())
}

/// Removes the text that follows the arguments of a call, with any white space before it, and returns it.
fn take_closing(call: &mut Vec<Part>) -> Option<String> {
    let after = call.iter().position(|part| *part == Part::Arguments)? + 1;
    if call.get(after) == Some(&Part::Space) {
        call.remove(after);
    }
    let Part::Text(text) = call.get(after)?.clone() else { return None };
    call.remove(after);
    Some(text)
}

/// Makes the first word of a template commit the model to a call, unless the template names its own place for that.
fn commit_after_first_word(parts: &mut Vec<Part>) {
    if matches!(parts.first(), Some(Part::Text(_))) && !parts.contains(&Part::Commit) {
        parts.insert(1, Part::Commit);
    }
}
