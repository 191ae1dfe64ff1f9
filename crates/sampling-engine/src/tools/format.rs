//! The description of how a model writes tool calls.

use super::notation::ArgumentSyntax;
use super::template::{self, Part};

/// How a model writes tool calls. Give it to [`SamplerBuilder::tool_format`](crate::SamplerBuilder::tool_format).
///
/// The sampler makes the masks, the [message](crate::Sequence::message) and the streamed parts from this one
/// description. A built-in format is a constant, and can be parsed from its [name](Self::NAMES) or told
/// [from a chat template](Self::from_chat_template). Any other is declared with [`from_template`](Self::from_template):
///
/// ```
/// # use sampling_engine::{ArgumentSyntax, ToolFormat};
/// let qwen: ToolFormat = "qwen-xml".parse()?;
///
/// let minimax = ToolFormat::from_template(r#"<invoke name="{name}"> {arguments} </invoke>"#)
///     .with_arguments(ArgumentSyntax::tagged(r#"<parameter name="{key}">{value}</parameter>"#))
///     .enclosed_by("<minimax:tool_call>", "</minimax:tool_call>");
/// # Ok::<(), sampling_engine::ParamsError>(())
/// ```
///
/// Where a text of a format holds the text of a special token, the model has to write that token. If a declaration is
/// faulty, each request with tools is refused, with an error that names the fault.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct ToolFormat(pub(super) Source);

/// A constant cannot hold a [`Declaration`], so a built-in format holds the function that makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Source {
    BuiltIn(BuiltIn),
    Declared(Box<Declaration>),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct BuiltIn {
    pub(super) name: &'static str,
    pub(super) declare: fn() -> ToolFormat,
}

impl PartialEq for BuiltIn {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for BuiltIn {}

impl Declaration {
    /// Whether the format can write a call's id after its arguments.
    pub(crate) fn has_ids_after_arguments(&self) -> bool {
        let has_late_id = |call: &Vec<Part>| {
            call.iter()
                .skip_while(|&part| *part != Part::Arguments)
                .any(|part| *part == Part::IdStart)
        };
        self.calls.iter().any(has_late_id)
    }
}

/// All that a format says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Declaration {
    /// The ways to write one call. There is at least one.
    pub(crate) calls: Vec<Vec<Part>>,
    pub(crate) separator: Vec<Part>,
    /// The ways to write the texts before the first call and after the last. There is at least one.
    pub(crate) enclosures: Vec<(Vec<Part>, Vec<Part>)>,
    pub(crate) arguments: ArgumentSyntax,
    /// Whether the calls must be the whole answer, with no text before them.
    pub(crate) is_only_at_start: bool,
    /// The markers that open and end the thinking, for a request that has none of its own.
    pub(crate) thinking: Option<(String, String)>,
    /// The markers that can come before an answer, and are no part of it.
    pub(crate) answer_openings: Vec<String>,
    /// The markers that can end an answer, and are no part of it.
    pub(crate) answer_closings: Vec<String>,
    /// Whether calls are only read, and no token is masked.
    pub(crate) is_unmasked: bool,
    /// Whether the format was made by [`ToolFormat::new`], so that its texts are exact and are no templates.
    is_exact: bool,
}

impl Declaration {
    /// Reads a separator or a closing.
    fn between_calls(&self, text: &str) -> Vec<Part> {
        if self.is_exact { template::exact(text) } else { template::padded(text) }
    }

    fn enclosure(&self, opening: &str, closing: &str) -> (Vec<Part>, Vec<Part>) {
        let mut opening_parts = self.between_calls(opening);
        if self.is_exact && !opening.is_empty() {
            opening_parts.push(Part::Commit);
        }
        (template::trim_start(opening_parts), template::trim_end(self.between_calls(closing)))
    }
}

impl ToolFormat {
    /// Makes a format from the three exact texts of a call, whose arguments are JSON. A call is `before_name`, the
    /// function's name, `after_name`, the arguments, and `after_arguments`. The first two must not be empty.
    ///
    /// ```
    /// # use sampling_engine::ToolFormat;
    /// let format = ToolFormat::new("<function=", ">", "</function>").separated_by("\n");
    /// ```
    pub fn new(
        before_name: impl Into<String>,
        after_name: impl Into<String>,
        after_arguments: impl Into<String>,
    ) -> Self {
        let call = [
            template::exact(&before_name.into()),
            vec![Part::Commit, Part::Name],
            template::exact(&after_name.into()),
            vec![Part::Arguments],
            template::exact(&after_arguments.into()),
        ];
        Self::of_call(call.concat(), true)
    }

    /// Makes a format from the template of one call.
    ///
    /// A template is the call as the model writes it. White space in it stands for any white space or none, and it can
    /// hold these placeholders:
    ///
    /// | placeholder | stands for |
    /// |---|---|
    /// | `{name}` | the function's name |
    /// | `{arguments}` | the arguments, which must come after the name |
    /// | `{number}` | one or more digits |
    /// | `{word}`, `{word:9}` | one or more letters and digits, or exactly that many |
    /// | `{id}` and `{/id}` | nothing, but the text between them is the call's [id](crate::ToolCall::id) |
    /// | `{commit}` | nothing, but a model that gets this far has to finish the call |
    ///
    /// Without a `{commit}`, the model has to finish a call once it has written the first word of the template or of
    /// the [opening](Self::enclosed_by). For a format that is [only at the start](Self::only_at_start), it has to once
    /// it begins the arguments.
    pub fn from_template(call: &str) -> Self {
        Self::of_call(template::parse(call.trim()), false)
    }

    fn of_call(call: Vec<Part>, is_exact: bool) -> Self {
        let mut declaration = Declaration { calls: vec![call], is_exact, ..Declaration::default() };
        declaration.separator = declaration.between_calls("");
        declaration.enclosures = vec![declaration.enclosure("", "")];
        Self(Source::Declared(Box::new(declaration)))
    }

    /// Adds another way to write a call, as a [template](Self::from_template).
    pub fn or_template(self, call: &str) -> Self {
        self.change(|format| format.calls.push(template::parse(call.trim())))
    }

    /// Sets the syntax of the arguments, which is JSON by default.
    pub fn with_arguments(self, syntax: ArgumentSyntax) -> Self {
        self.change(|format| format.arguments = syntax)
    }

    /// Sets the text between two calls. In a format that was made from a template, it is a template too, and can have
    /// white space around it.
    pub fn separated_by(self, separator: impl Into<String>) -> Self {
        self.change(|format| format.separator = format.between_calls(&separator.into()))
    }

    /// Sets the texts before and after all the calls. In a format that was made from a template, they are templates
    /// too.
    pub fn enclosed_by(self, opening: impl Into<String>, closing: impl Into<String>) -> Self {
        self.change(|format| format.enclosures.clear()).or_enclosed_by(opening, closing)
    }

    /// Adds another pair of texts that can stand before and after all the calls.
    pub fn or_enclosed_by(self, opening: impl Into<String>, closing: impl Into<String>) -> Self {
        self.change(|format| {
            format.enclosures.push(format.enclosure(&opening.into(), &closing.into()))
        })
    }

    /// Allows calls only at the start of the answer, with no text before or after them. This suits a format whose start
    /// could also appear inside an ordinary answer.
    pub fn only_at_start(self) -> Self {
        self.change(|format| format.is_only_at_start = true)
    }

    /// Sets the markers that open and end the thinking, for a format that has its own. A request's markers take their
    /// place.
    pub fn with_thinking(self, start: impl Into<String>, end: impl Into<String>) -> Self {
        self.change(|format| format.thinking = Some((start.into(), end.into())))
    }

    /// Sets the markers that the model writes around an answer, and that the message leaves out. After one of the
    /// `closings`, the output is read as if it had just started.
    pub fn with_answer_between(self, openings: &[&str], closings: &[&str]) -> Self {
        self.change(|format| {
            format.answer_openings = openings.iter().map(|&text| text.into()).collect();
            format.answer_closings = closings.iter().map(|&text| text.into()).collect();
        })
    }

    /// Only reads calls, and masks nothing. This needs no `guided` feature.
    ///
    /// A call is then reported once its arguments are whole, and only if it is of an offered tool and fits its schema.
    /// The text of any other stays in the answer.
    pub fn without_masks(self) -> Self {
        self.change(|format| format.is_unmasked = true)
    }

    fn change(self, change: impl FnOnce(&mut Declaration)) -> Self {
        let mut declaration = self.into_declaration();
        change(&mut declaration);
        Self(Source::Declared(Box::new(declaration)))
    }

    pub(crate) fn into_declaration(self) -> Declaration {
        match self.0 {
            Source::BuiltIn(built_in) => (built_in.declare)().into_declaration(),
            Source::Declared(declaration) => *declaration,
        }
    }
}
