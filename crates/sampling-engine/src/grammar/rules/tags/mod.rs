//! Reading structural tags, which describe free text with tagged parts.
//!
//! xgrammar's form is a tree of *formats*, each a JSON object with a `type`. vLLM's form, a list of
//! `structures` with `triggers`, is first rewritten as one such format. This format asks for "yes" between two markers:
//!
//! ```json
//! {"type": "tag", "begin": "<a>", "content": {"type": "const_string", "value": "yes"}, "end": "</a>"}
//! ```

mod dispatch;
mod false_starts;
mod located;
mod text;

use std::borrow::Cow;

use serde_json::{Value, json};

use super::tokens::TokenSet;
use super::{Node, NodeId, Rules, Times, gbnf};
use crate::grammar::allowance::{Allowance, STEPS_PER_JSON_BYTE};
use crate::grammar::values::{Style, Values};
use crate::schema::{Options, WorkLimit};
use crate::tools::notation::{ArgumentSyntax, Notation};
use crate::vocabulary::TokenTable;
use crate::vocabulary::marker::Marker;
use located::Located;

/// Each type of format, with its keys. Any other key is refused.
const KEYS: [(&str, &[&str]); 21] = [
    ("const_string", &["value"]),
    ("json_schema", &["json_schema", "style", "any_order", "max_whitespace_cnt", "excludes"]),
    ("qwen_xml_parameter", &["json_schema"]),
    ("any_text", &["excludes", "max_chars"]),
    ("regex", &["pattern"]),
    ("grammar", &["grammar", "syntax"]),
    ("token", &["token"]),
    ("exclude_token", &["exclude_tokens"]),
    ("any_tokens", &["exclude_tokens", "max_tokens"]),
    ("sequence", &["elements"]),
    ("or", &["elements"]),
    ("optional", &["content"]),
    ("star", &["content"]),
    ("plus", &["content"]),
    ("repeat", &["content", "min", "max"]),
    ("tag", TAG_KEYS),
    ("tags_with_separator", &["tags", "separator", "at_least_one", "stop_after_first"]),
    ("triggered_tags", &["triggers", "tags", "excludes", "at_least_one", "stop_after_first"]),
    (
        "token_triggered_tags",
        &["trigger_tokens", "tags", "exclude_tokens", "at_least_one", "stop_after_first"],
    ),
    ("dispatch", &["rules", "loop", "excludes"]),
    ("token_dispatch", &["rules", "loop", "exclude_tokens"]),
];
const TAG_KEYS: &[&str] = &["begin", "content", "end"];

/// Translates a structural tag to llguidance's Lark. Wherever a fixed text of the tag holds the text
/// of a special token, the grammar requires that token.
pub(in super::super) fn to_lark(
    json: &str,
    closes_objects: bool,
    table: &TokenTable,
    allowance: &Allowance,
) -> Result<String, String> {
    allowance.spend(STEPS_PER_JSON_BYTE * json.len())?;
    let tag: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
    let root = Located::new(&tag, "structural_tag");
    root.check_type("structural_tag")?;
    let format = if tag["structures"].is_null() {
        root.check_keys(&["format"])?;
        Cow::Borrowed(tag.get("format").ok_or("it has neither structures nor a format")?)
    } else {
        Cow::Owned(format_of_structures(&root)?)
    };
    let work = WorkLimit::for_bytes(json.len());
    let mut reader = TagReader { rules: Rules::new(allowance), table, closes_objects, work };
    let format = Located::new(&format, "format");
    let root = if needs_closing(&format)? {
        // The empty closing lets white space follow the last argument.
        reader.schema(&format, &[Marker::with_special_tokens("", table)])?
    } else {
        reader.format(&format, &Ends::default())?
    };
    reader.rules.into_lark(root, table)
}

/// Rewrites vLLM's form of a structural tag as xgrammar's.
fn format_of_structures(root: &Located<'_>) -> Result<Value, String> {
    root.check_keys(&["structures", "triggers"])?;
    let mut tags = Vec::new();
    for structure in root.at("structures").items()? {
        structure.check_keys(&["begin", "schema", "end"])?;
        let structure = structure.value;
        let content = json!({"type": "json_schema", "json_schema": structure["schema"]});
        tags.push(
            json!({"begin": structure["begin"], "content": content, "end": structure["end"]}),
        );
    }
    Ok(json!({"type": "triggered_tags", "tags": tags, "triggers": root.value["triggers"]}))
}

/// What can close the tag around a format, and so cannot be in the format's free text. Outside any tag there is nothing.
#[derive(Default)]
struct Ends<'a> {
    texts: Vec<&'a str>,
    tokens: Vec<u32>,
}

/// Turns formats into nodes.
struct TagReader<'a> {
    rules: Rules<'a>,
    table: &'a TokenTable,
    closes_objects: bool,
    /// The work that all the tag's schemas share.
    work: WorkLimit,
}

impl TagReader<'_> {
    /// Reads a format of any type.
    fn format(&mut self, format: &Located<'_>, ends: &Ends<'_>) -> Result<NodeId, String> {
        // Any format can copy the ends.
        self.rules.allowance.spend(size_of_val(&ends.texts[..]))?;
        match checked_type(format)? {
            "optional" => self.repeated(format, Times::OPTIONAL, ends),
            "star" => self.repeated(format, Times::ZERO_OR_MORE, ends),
            "plus" => self.repeated(format, Times::ONE_OR_MORE, ends),
            "repeat" => self.repeated(format, format.times()?, ends),
            "const_string" => Ok(self.rules.fixed_text(format.at("value").text()?, self.table)),
            "json_schema" | "qwen_xml_parameter" => self.schema(format, &[]),
            "regex" => {
                let pattern = format.at("pattern").text()?;
                self.rules.pattern(pattern).map_err(|cause| format.fault(cause))
            }
            "grammar" => {
                let syntax = format.at("syntax");
                if !syntax.value.is_null() && syntax.value != "ebnf" {
                    return Err(syntax.fault("only ebnf is supported"));
                }
                let grammar = format.at("grammar").text()?;
                gbnf::read(grammar, &mut self.rules, self.table)
                    .map_err(|cause| format.fault(cause))
            }
            "any_text" => {
                let excluded = [&format.at("excludes").texts()?[..], &ends.texts].concat();
                Ok(self.rules.free_text(&excluded, format.at("max_chars").limit()?))
            }
            "token" => Ok(self.rules.add(Node::Token(TokenSet::Only(format.token(self.table)?)))),
            "exclude_token" => self.other_token(format, ends, &[]),
            "any_tokens" => {
                let token = self.other_token(format, ends, &[])?;
                Ok(self
                    .rules
                    .repeat(token, Times { fewest: 0, most: format.at("max_tokens").limit()? }))
            }
            "sequence" => self.sequence(format, ends),
            "or" => {
                let elements = format.at("elements").items()?;
                let elements =
                    elements.iter().map(|it| self.format(it, ends)).collect::<Result<_, _>>()?;
                Ok(self.rules.choice(elements))
            }
            "tag" => self.tag(format),
            "tags_with_separator" => self.tags_with_separator(format),
            dispatching => self.dispatch(dispatching, format, ends),
        }
    }

    /// Returns a node for one token that is not among the format's `exclude_tokens`, the `ends` or the `triggers`.
    fn other_token(
        &mut self,
        format: &Located<'_>,
        ends: &Ends<'_>,
        triggers: &[u32],
    ) -> Result<NodeId, String> {
        let excluded =
            [&format.at("exclude_tokens").tokens(self.table)?[..], &ends.tokens, triggers].concat();
        Ok(self.rules.add(Node::Token(TokenSet::AllBut(excluded))))
    }

    /// Reads a format that repeats its `content`.
    fn repeated(
        &mut self,
        format: &Located<'_>,
        times: Times,
        ends: &Ends<'_>,
    ) -> Result<NodeId, String> {
        let content = self.format(&format.at("content"), ends)?;
        Ok(self.rules.repeat(content, times))
    }

    /// Reads a `sequence`, in which a fixed text closes any tagged arguments before it.
    fn sequence(&mut self, format: &Located<'_>, ends: &Ends<'_>) -> Result<NodeId, String> {
        let mut elements = format.at("elements").items()?.into_iter().peekable();
        let mut parts = Vec::new();
        while let Some(element) = elements.next() {
            if needs_closing(&element)?
                && let Some(closing) = elements.next_if(|next| next.value["type"] == "const_string")
            {
                checked_type(&closing)?;
                let closing = Marker::with_special_tokens(closing.at("value").text()?, self.table);
                parts.push(self.schema(&element, &[closing])?);
            } else {
                parts.push(self.format(&element, ends)?);
            }
        }
        Ok(self.rules.sequence(parts))
    }

    /// Reads a format that has a `json_schema`. In a style with tags, the node also takes one of the `closings`.
    fn schema(&mut self, format: &Located<'_>, closings: &[Marker]) -> Result<NodeId, String> {
        let document = format.at("json_schema");
        if !document.value.is_object() && document.value != true {
            return Err(document.fault("expected a JSON Schema"));
        }
        let mut style = Style::of_schema(document.value).map_err(|cause| document.fault(cause))?;
        if let Some(most) = format.at("max_whitespace_cnt").limit()? {
            style.limit_space(most as usize);
        }
        let (syntax, labels) = syntax_of(format)?;
        style.labels = labels;
        style.excluded = format.at("excludes").texts()?.into_iter().map(String::from).collect();
        if style.excluded.iter().any(String::is_empty) {
            return Err(format.at("excludes").fault("expected texts that are not empty"));
        }
        let notation = syntax.compile("", self.table)?;
        let options = Options {
            closes_objects: self.closes_objects,
            has_any_order: format.at("any_order").flag(false)?,
            is_arguments: notation != Notation::Json,
        };
        let values =
            Values { document: document.value, options, style, notation: &notation, closings };
        let written_before = self.rules.values.lines.len();
        let rule = values
            .write(&mut self.rules.values, self.table, &mut self.work)
            .map_err(|cause| document.fault(cause))?;
        self.rules.allowance.spend(2 * (self.rules.values.lines.len() - written_before))?;
        Ok(self
            .rules
            .add(Node::Values { rule, is_tagged: matches!(notation, Notation::Tagged(_)) }))
    }

    /// Reads a tag: its `begin`, its `content` and one of its `end`s.
    fn tag(&mut self, tag: &Located<'_>) -> Result<NodeId, String> {
        let begin = match tag.at("begin") {
            token if token.value.is_object() => {
                self.rules.add(Node::Token(TokenSet::Only(token.token(self.table)?)))
            }
            text => self.rules.fixed_text(text.text()?, self.table),
        };
        let rest = self.tag_after_begin(tag)?;
        Ok(self.rules.sequence([begin, rest]))
    }

    /// Reads the `content` and the `end` of a tag.
    fn tag_after_begin(&mut self, tag: &Located<'_>) -> Result<NodeId, String> {
        tag.check_type("tag")?;
        tag.check_keys(TAG_KEYS)?;
        let end = tag.at("end");
        let mut ends = Ends::default();
        if end.value.is_object() {
            ends.tokens.push(end.token(self.table)?);
        } else {
            ends.texts = end.texts()?;
        }
        if ends.texts.is_empty() && ends.tokens.is_empty() {
            return Err(end.fault("expected a text, a list of texts or a token"));
        }

        let content = tag.at("content");
        if needs_closing(&content)? {
            let of_texts =
                ends.texts.iter().map(|text| Marker::with_special_tokens(text, self.table));
            let of_tokens =
                ends.tokens.iter().map(|&id| Marker::of_tokens(&[id], Some(self.table)));
            return self.schema(&content, &Vec::from_iter(of_texts.chain(of_tokens)));
        }

        let content = self.format(&content, &ends)?;
        let mut end_nodes: Vec<NodeId> =
            ends.texts.iter().map(|text| self.rules.fixed_text(text, self.table)).collect();
        end_nodes
            .extend(ends.tokens.iter().map(|&id| self.rules.add(Node::Token(TokenSet::Only(id)))));
        let end = self.rules.choice(end_nodes);
        Ok(self.rules.sequence([content, end]))
    }

    /// Reads a list of tags that has a `separator` between them and no free text.
    fn tags_with_separator(&mut self, format: &Located<'_>) -> Result<NodeId, String> {
        let mut tags = Vec::new();
        for tag in format.at("tags").items()? {
            tags.push(self.tag(&tag)?);
        }
        let any_tag = self.rules.choice(tags);
        let separator = self.rules.fixed_text(format.at("separator").text()?, self.table);

        let mut list = any_tag;
        if !format.at("stop_after_first").flag(false)? {
            let next = self.rules.sequence([separator, any_tag]);
            let more = self.rules.repeat(next, Times::ZERO_OR_MORE);
            list = self.rules.sequence([any_tag, more]);
        }
        if !format.at("at_least_one").flag(false)? {
            list = self.rules.repeat(list, Times::OPTIONAL);
        }
        Ok(list)
    }
}

/// Returns the type of a format, after checking that the format has only the keys of that type.
fn checked_type(format: &Located<'_>) -> Result<&'static str, String> {
    let name = format.at("type").text()?;
    let Some(&(known, keys)) = KEYS.iter().find(|(known, _)| *known == name) else {
        return Err(format.fault(format!("the type {name:.80} is not supported")));
    };
    format.check_keys(keys)?;
    Ok(known)
}

/// Whether a format is of arguments between tags, which have no end of their own.
///
/// White space after one such argument can lead to another or to what follows them. A lexer can only wait to see which
/// if both are terminals of the arguments' own grammar, so that grammar is given its closings.
fn needs_closing(format: &Located<'_>) -> Result<bool, String> {
    let has_schema = matches!(checked_type(format)?, "json_schema" | "qwen_xml_parameter");
    Ok(has_schema && syntax_of(format)?.0.needs_closing())
}

/// Returns the syntax of the values of a format that has a `json_schema`, and its [labels](Style::labels).
fn syntax_of(format: &Located<'_>) -> Result<(ArgumentSyntax, Option<[&'static str; 2]>), String> {
    // DeepSeek's tags go on after the key with ` string="true">` or ` string="false">`.
    let deepseek = |element: &str| {
        let template = format!(r#"<{element} name="{{key}}"{{value}}</{element}>"#);
        (ArgumentSyntax::tagged(template), Some([r#" string="true">"#, r#" string="false">"#]))
    };
    let style = format.at("style");
    let default = if format.value["type"] == "qwen_xml_parameter" { "qwen_xml" } else { "json" };
    let syntax = match if style.value.is_null() { default } else { style.text()? } {
        "json" => ArgumentSyntax::JSON,
        "qwen_xml" => ArgumentSyntax::qwen_xml(),
        "glm_xml" => ArgumentSyntax::glm_xml(),
        "minimax_xml" => ArgumentSyntax::tagged(r#"<parameter name="{key}">{value}</parameter>"#),
        "deepseek_xml" => return Ok(deepseek("｜DSML｜parameter")),
        "deepseek_v4_1_xml" => return Ok(deepseek("｜DSML｜ parameter")),
        "gemma" => ArgumentSyntax::GEMMA,
        _ => {
            let known =
                "json, qwen_xml, glm_xml, minimax_xml, deepseek_xml, deepseek_v4_1_xml or gemma";
            return Err(style.fault(format!("expected {known}")));
        }
    };
    Ok((syntax, None))
}
