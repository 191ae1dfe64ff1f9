//! Reading the tools that a request offers, and its choice among them.

use std::collections::HashSet;

use sampling_params::{ParamsError, SamplingParams, ToolChoice, Warning, refuse, require};
use serde_json::{Value, json};

use crate::schema::{Options, Schema, WorkLimit, parse_document};

/// The most warnings about one list of tools. One more then says how many were left out.
const MOST_WARNINGS: usize = 64;

/// The most entries in a list of tools. An entry can be a dozen bytes long, and yet takes kilobytes to hold and compile.
const MOST_TOOLS: usize = 4096;

/// A function that a request offers.
#[derive(Debug)]
pub(crate) struct Tool {
    pub(crate) name: String,
    /// The schema of the arguments, whose root takes only objects.
    pub(crate) schema: Schema,
    /// Whether the arguments come in the schema's order.
    #[cfg_attr(not(feature = "guided"), allow(dead_code))]
    pub(crate) is_strict: bool,
}

/// How many calls an output has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Demand {
    /// The output has no call.
    NoCall,
    /// The model decides whether to call.
    Optional,
    /// The output is only calls, and has at least one.
    Required,
}

/// The calls that a request lets the model make.
#[derive(Debug)]
pub(crate) struct Offer {
    /// All the request's functions, in its order. A tool is known by its index here.
    pub(crate) tools: Vec<Tool>,
    /// The tools whose names are recognised, sorted by name. Those are the tools that may be called, or all of them if
    /// none may.
    pub(crate) by_name: Vec<usize>,
    pub(crate) demand: Demand,
    /// Whether the output has at most one call.
    pub(crate) is_single: bool,
    /// Whether `tool_choice` names the one function to call.
    pub(crate) is_named: bool,
}

impl Offer {
    /// Reads the request's tools. The result is `None` if it offers no function.
    pub(crate) fn new(
        params: &SamplingParams,
        warnings: &mut Vec<Warning>,
    ) -> Result<Option<Self>, ParamsError> {
        let list = params.tools.as_ref().map_or("[]", |tools| tools.as_str());
        let tools = read_tools(list, params.closed_objects == Some(true), warnings)?;
        let choice = params.tool_choice.as_ref().unwrap_or(&ToolChoice::Auto);
        let (chosen, mut demand) = match choice {
            ToolChoice::None => (None, Demand::NoCall),
            ToolChoice::Required => (None, Demand::Required),
            ToolChoice::Function(name) => (Some(std::slice::from_ref(name)), Demand::Required),
            ToolChoice::Allowed { names, is_required: true } => {
                (Some(&names[..]), Demand::Required)
            }
            ToolChoice::Allowed { names, .. } => (Some(&names[..]), Demand::Optional),
            _ => (None, Demand::Optional),
        };
        require!(
            demand != Demand::Required || !tools.is_empty(),
            "tools",
            "a list with no function",
            "a list with at least one, as tool_choice demands a call"
        );
        if tools.is_empty() {
            return Ok(None);
        }

        let mut by_name: Vec<usize> = (0..tools.len()).collect();
        by_name.sort_unstable_by_key(|&tool| &tools[tool].name);
        match chosen {
            None => {}
            Some([]) if demand == Demand::Optional => demand = Demand::NoCall,
            Some([]) => refuse!(
                "tool_choice",
                "a list with no function",
                "a list with at least one, as its mode is required"
            ),
            Some(names) => {
                for name in names {
                    let is_offered =
                        by_name.binary_search_by_key(&name, |&tool| &tools[tool].name).is_ok();
                    require!(
                        is_offered,
                        "tool_choice",
                        format!("the function {name:?}"),
                        "one of the tools"
                    );
                }
                let names: HashSet<&String> = names.iter().collect();
                by_name.retain(|&tool| names.contains(&tools[tool].name));
            }
        }
        let is_named = matches!(choice, ToolChoice::Function(_));
        let is_single = is_named || params.parallel_tool_calls == Some(false);
        Ok(Some(Self { tools, by_name, demand, is_single, is_named }))
    }
}

/// Whether a request's `tool_choice` asks for at least one call.
pub(crate) fn demands_a_call(params: &SamplingParams) -> bool {
    matches!(
        params.tool_choice,
        Some(
            ToolChoice::Required
                | ToolChoice::Function(_)
                | ToolChoice::Allowed { is_required: true, .. }
        )
    )
}

/// Reads the functions in the JSON `list` of a request's tools.
pub(crate) fn read_tools(
    list: &str,
    closes_objects: bool,
    warnings: &mut Vec<Warning>,
) -> Result<Vec<Tool>, ParamsError> {
    let entries: Vec<Value> = match parse_document(list) {
        Ok(Value::Array(entries)) => entries,
        Ok(Value::Object(_)) => refuse!("tools", "a map", "a list"),
        Ok(other) => refuse!("tools", format!("{:.80}", other.to_string()), "a list"),
        Err(error) => refuse!("tools", "malformed", "a list in JSON ({error})"),
    };
    let count = format_args!("a list of {}", entries.len());
    require!(entries.len() <= MOST_TOOLS, "tools", count, "a list of at most {MOST_TOOLS}");
    let mut reader =
        ToolReader { closes_objects, work: WorkLimit::for_bytes(list.len()), warnings: Vec::new() };
    let mut tools = Vec::new();
    let mut names = HashSet::new();
    for (index, entry) in entries.iter().enumerate() {
        let Some(tool) = reader.tool(index, entry)? else { continue };
        if !names.insert(tool.name.clone()) {
            return Err(ParamsError::repeated("tools", tool.name));
        }
        tools.push(tool);
    }

    let left_out_count = reader.warnings.len().saturating_sub(MOST_WARNINGS);
    warnings.extend(reader.warnings.into_iter().take(MOST_WARNINGS));
    if left_out_count > 0 {
        warnings.push(Warning::Unsupported(format!(
            "each of {left_out_count} more parts of the tools"
        )));
    }
    Ok(tools)
}

struct ToolReader {
    closes_objects: bool,
    /// The work that all the tools' schemas share.
    work: WorkLimit,
    warnings: Vec<Warning>,
}

impl ToolReader {
    /// Reads the entry at `index` of the list. The result is `None` for a tool that is no function.
    fn tool(&mut self, index: usize, entry: &Value) -> Result<Option<Tool>, ParamsError> {
        let kind = &entry["type"];
        if !kind.is_null() && kind != "function" {
            let reason = format!(
                "its type is {:.80}, and the sampler only handles functions",
                kind.to_string()
            );
            self.warnings.push(Warning::no_effect(format!("tools[{index}]"), reason));
            return Ok(None);
        }
        // OpenAI's chat API has a function's fields under `function`. The other APIs have them in the entry itself.
        let (function, path) = match entry.get("function") {
            Some(function) => (function, format!("tools[{index}].function")),
            None => (entry, format!("tools[{index}]")),
        };
        let Some(name) = function["name"].as_str().filter(|name| is_plain_name(name)) else {
            refuse!(
                &format!("{path}.name"),
                &function["name"],
                "a text of letters, digits, spaces and _-.:/"
            )
        };
        let is_strict = match function.get("strict").or(entry.get("strict")) {
            None | Some(Value::Null) => false,
            Some(Value::Bool(is_strict)) => *is_strict,
            Some(other) => refuse!(&format!("{path}.strict"), other, "true or false"),
        };

        let no_arguments = json!({"additionalProperties": false});
        // Anthropic's API has the schema under `input_schema`, and the Model Context Protocol under `inputSchema`.
        let documents =
            [&function["parameters"], &function["input_schema"], &function["inputSchema"]];
        let document =
            documents.into_iter().find(|document| !document.is_null()).unwrap_or(&no_arguments);
        if document.get("x-guidance").is_some() {
            let key = format!("x-guidance in the tool {name:.80}");
            self.warnings
                .push(Warning::no_effect(key, "the tool format decides how arguments are written"));
        }
        let schema = if is_strict {
            self.strict_schema(document).map_err(|fault| {
                let value = format!("the schema of the strict tool {name:?}");
                let expected = format!("one that can be enforced whole: {fault}");
                ParamsError::invalid(&format!("{path}.parameters"), value, expected)
            })?
        } else {
            self.loose_schema(name, document)
        };
        Ok(Some(Tool { name: name.into(), schema, is_strict }))
    }

    fn options(&self, has_any_order: bool) -> Options {
        Options { closes_objects: self.closes_objects, has_any_order, is_arguments: true }
    }

    /// Reads a schema that has to be enforced whole. An error says what is wrong with it.
    fn strict_schema(&mut self, document: &Value) -> Result<Schema, String> {
        let schema = Schema::read(document, self.options(false), &mut self.work)?;
        match schema.left_out.first() {
            Some(left_out) => Err(left_out.to_string()),
            None => Ok(schema),
        }
    }

    /// Reads all of a schema that can be enforced, and warns of the rest.
    fn loose_schema(&mut self, name: &str, document: &Value) -> Schema {
        match Schema::read(document, self.options(true), &mut self.work) {
            Ok(schema) => {
                for left_out in &schema.left_out {
                    let key = format!("{} in the tool {name:.80}", left_out.keyword);
                    self.warnings.push(Warning::no_effect(key, left_out.reason));
                }
                schema
            }
            Err(reason) => {
                self.warnings
                    .push(Warning::no_effect(format!("the schema of the tool {name:.80}"), reason));
                Schema::of_any_object()
            }
        }
    }
}

/// Whether a function's name can be written into a call as it is, with no escapes.
fn is_plain_name(name: &str) -> bool {
    let is_plain = |character: char| character.is_alphanumeric() || "_-.:/ ".contains(character);
    !name.is_empty() && name.chars().all(is_plain)
}
