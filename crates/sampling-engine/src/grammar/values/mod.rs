//! Translating [schemas](crate::schema) to llguidance's Lark.
//!
//! llguidance has a compiler of JSON Schemas, but it writes only JSON, keeps properties in one order, and lacks some of
//! JSON's escapes. Tool calls need more, and every schema here goes the same way so that all behave alike.
//!
//! - `writer` follows a schema's graph, and `tagged` adds the notation in which each argument stands between tags.
//! - `members` has the rules for which properties come, and `numbers`, `strings` and `spelling` have the terminals.
//! - `style` has JSON's white space and separators, and `lark` collects the lines.

mod lark;
mod members;
mod numbers;
mod spelling;
mod strings;
mod style;
mod tagged;
mod writer;

use serde_json::Value;

use super::allowance::Allowance;
use super::source::selector;
use crate::schema::{Options, Schema, WorkLimit, parse_document};
use crate::tools::notation::Notation;
use crate::tools::offer::Tool;
use crate::vocabulary::TokenTable;
use crate::vocabulary::marker::Marker;
pub(super) use lark::Lark;
use lark::{Expr, joined};
pub(super) use style::Style;
use writer::{Level, Writer};

/// A JSON Schema, with all that says how its values are written.
pub(super) struct Values<'a> {
    pub(super) document: &'a Value,
    pub(super) options: Options,
    pub(super) style: Style,
    pub(super) notation: &'a Notation,
    /// The texts of which one ends tagged arguments. If there are none, they end with their last tag.
    pub(super) closings: &'a [Marker],
}

impl Values<'_> {
    /// Adds the lines of the values to `lark`, and returns the name of their rule. It fails if the schema has a keyword
    /// that cannot be enforced.
    pub(super) fn write(
        &self,
        lark: &mut Lark,
        table: &TokenTable,
        work: &mut WorkLimit,
    ) -> Result<String, String> {
        let schema = Schema::read(self.document, self.options, work)?;
        let mut left_out = schema.left_out.clone();
        left_out.retain(|left_out| !self.style.excuses(left_out));
        if !left_out.is_empty() {
            return Err(joined(&left_out, "; "));
        }
        let mut writer = Writer::new(lark, table, self.notation, &self.style);
        writer.has_any_order = self.options.has_any_order;
        let root = if self.options.is_arguments {
            write_arguments(&mut writer, &schema, self.notation, self.closings)
        } else {
            writer.node(&schema, schema.root)
        };
        writer.finish(&schema);
        if writer.lists_excluded {
            return Err("it lists a key or a string that holds one of the excludes".into());
        }
        let name = lark.rule(root).to_string();
        lark.check()?;
        Ok(name)
    }
}

/// Translates the text of a JSON Schema to a whole grammar. With `takes_leading_space`, white space can come first.
pub(super) fn json_to_lark(
    text: &str,
    closes_objects: bool,
    takes_leading_space: bool,
    table: &TokenTable,
    allowance: &Allowance,
) -> Result<String, String> {
    let document = parse_document(text)?;
    let values = Values {
        document: &document,
        options: Options { closes_objects, ..Options::default() },
        style: Style::of_schema(&document)?,
        notation: &Notation::Json,
        closings: &[],
    };
    let mut lark = Lark::new(allowance);
    let root = values.write(&mut lark, table, &mut WorkLimit::for_bytes(text.len()))?;
    let space = if takes_leading_space {
        lark.regex(&style::space_up_to(style::LONGEST_SPACE))
    } else {
        Expr::text("")
    };
    lark.check()?;
    Ok(format!("start: {space} {root}\n{}", lark.lines))
}

/// Translates a schema that is a sub-grammar of one in Lark. All such schemas of a request share `work`.
pub(super) fn nested_json_to_lark(
    document: &Value,
    table: &TokenTable,
    work: &mut WorkLimit,
    allowance: &Allowance,
) -> Result<String, String> {
    let values = Values {
        document,
        options: Options::default(),
        style: Style::of_schema(document)?,
        notation: &Notation::Json,
        closings: &[],
    };
    let mut lark = Lark::new(allowance);
    let root = values.write(&mut lark, table, work)?;
    Ok(format!("start: {root}\n{}", lark.lines))
}

/// Writes one grammar for the arguments of all the `tools`.
///
/// A text of the grammar is a tool's [`selector`], its arguments, and then anything at all. The last part lets a token
/// run on past the arguments, where the reading of the output judges it.
pub(super) fn arguments_to_lark(
    tools: &[Tool],
    notation: &Notation,
    table: &TokenTable,
    allowance: &Allowance,
) -> Result<String, String> {
    let closings = match notation {
        Notation::Tagged(tags) => std::slice::from_ref(&tags.closing),
        _ => &[],
    };
    let mut lark = Lark::new(allowance);
    let style = Style::default();
    let mut writer = Writer::new(&mut lark, table, notation, &style);
    let mut choices = Vec::new();
    for tool in tools {
        // The request keeps a copy of each schema, to read its calls with.
        allowance.record(tool.schema.bytes());
        writer.has_any_order = !tool.is_strict;
        choices.push(write_arguments(&mut writer, &tool.schema, notation, closings));
        writer.finish(&tool.schema);
    }
    // Each round groups the choices by one more digit of their selectors, from the last digit back. So the parser has
    // at most ten of them in view, however many tools there are.
    for _ in 0..selector(0, tools.len()).len() {
        let group = |ten: &[Expr]| {
            let options: Vec<String> = ten
                .iter()
                .enumerate()
                .map(|(digit, choice)| format!("\"{digit}\" {choice}"))
                .collect();
            lark.rule(joined(&options, "|"))
        };
        choices = choices.chunks(10).map(group).collect();
    }
    lark.check()?;
    Ok(format!("start: {} /(?s:.*)/\n{}", joined(&choices, "|"), lark.lines))
}

fn write_arguments(
    writer: &mut Writer<'_>,
    schema: &Schema,
    notation: &Notation,
    closings: &[Marker],
) -> Expr {
    let mut options = Vec::new();
    for objects in schema.branches(schema.root).iter().filter_map(|branch| branch.objects.as_ref())
    {
        options.push(match notation {
            Notation::Tagged(tags) => writer.tagged_object(schema, objects, tags, closings),
            _ => writer.object(schema, objects, Level::Arguments),
        });
    }
    writer.lark.any_of(options)
}
