//! Multiplying out the keywords that name other schemas: `$ref`, `allOf`, `anyOf` and `oneOf`.

use serde_json::{Map, Value};

use super::read::Reader;
use super::work::TOO_COMPLEX;

/// The most subschemas inside each other that apply to one value. Following them recurses, so this protects the stack.
const DEEPEST: usize = 128;

/// A subschema's keywords.
pub(super) type Keywords = Map<String, Value>;

/// The option that a branch has taken at one `oneOf`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Pick {
    /// The address of the `oneOf` in the document.
    pub(super) site: usize,
    pub(super) option: usize,
}

/// One way through the `anyOf`s and `oneOf`s of some subschemas.
#[derive(Clone, Default)]
pub(super) struct Combination<'a> {
    /// The subschemas whose own keywords all apply on this way.
    pub(super) parts: Vec<&'a Keywords>,
    pub(super) picks: Vec<Pick>,
}

type Combinations<'a> = Result<Vec<Combination<'a>>, &'static str>;

impl<'a> Reader<'a> {
    /// Returns every way to fit all of `subschemas`.
    pub(super) fn combinations(&mut self, subschemas: &[&'a Value]) -> Combinations<'a> {
        let mut ways = vec![Combination::default()];
        for subschema in subschemas {
            ways = self.narrow(ways, subschema, &mut Vec::new())?;
        }
        Ok(ways)
    }

    /// Returns the ways to fit both one of `ways` and `subschema`. `enclosing` has the subschemas that have led to it.
    fn narrow(
        &mut self,
        mut ways: Vec<Combination<'a>>,
        subschema: &'a Value,
        enclosing: &mut Vec<*const Value>,
    ) -> Combinations<'a> {
        let keywords = match subschema {
            Value::Object(keywords) => keywords,
            Value::Bool(true) => return Ok(ways),
            Value::Bool(false) => return Ok(Vec::new()),
            _ => {
                self.schema.leave_out("a subschema", "it is neither an object nor a boolean");
                return Ok(ways);
            }
        };
        // A subschema that needs the same value to fit itself first is a circle, which no value gets out of.
        if enclosing.contains(&std::ptr::from_ref(subschema)) {
            return Ok(Vec::new());
        }
        if enclosing.len() == DEEPEST {
            return Err(TOO_COMPLEX);
        }
        self.work.spend(keywords.len() + ways.iter().map(Combination::size).sum::<usize>())?;

        enclosing.push(subschema);
        if !keywords.contains_key("properties") {
            add_part(&mut ways, keywords);
        }
        // The keywords are taken in the document's order, which thus decides the order of the properties.
        for (keyword, value) in keywords {
            match keyword.as_str() {
                "properties" => add_part(&mut ways, keywords),
                _ if value.is_null() => {}
                "$ref" => match self.resolve(value)? {
                    Some(target) => ways = self.narrow(ways, target, enclosing)?,
                    None => self.schema.leave_out("$ref", "it names no part of this document"),
                },
                "allOf" => {
                    for part in self.options_of("allOf", value).unwrap_or_default() {
                        self.work.spend(1)?;
                        ways = self.narrow(ways, part, enclosing)?;
                    }
                }
                "anyOf" => ways = self.fork(ways, "anyOf", value, enclosing)?,
                "oneOf" => ways = self.fork(ways, "oneOf", value, enclosing)?,
                _ => {}
            }
        }
        enclosing.pop();
        Ok(ways)
    }

    /// Returns the ways to fit both one of `ways` and one of the options in `list`, which is the value of `keyword`.
    fn fork(
        &mut self,
        ways: Vec<Combination<'a>>,
        keyword: &'static str,
        list: &'a Value,
        enclosing: &mut Vec<*const Value>,
    ) -> Combinations<'a> {
        let Some(options) = self.options_of(keyword, list) else { return Ok(ways) };
        let mut forked = Vec::new();
        for (option, subschema) in options.iter().enumerate() {
            self.work.spend(1 + ways.iter().map(Combination::copying_work).sum::<usize>())?;
            for mut way in self.narrow(ways.clone(), subschema, enclosing)? {
                if keyword == "oneOf" {
                    way.picks.push(Pick { site: std::ptr::from_ref(list).addr(), option });
                }
                forked.push(way);
            }
        }
        Ok(forked)
    }

    fn options_of(&mut self, keyword: &'static str, list: &'a Value) -> Option<&'a [Value]> {
        if !list.is_array() {
            self.schema.leave_out(keyword, "it is not a list");
        }
        list.as_array().map(Vec::as_slice)
    }
}

impl Combination<'_> {
    fn size(&self) -> usize {
        1 + self.parts.len()
    }

    /// The work of making a copy, which has two lists of its own.
    fn copying_work(&self) -> usize {
        const EMPTY_WORK: usize = 8;
        EMPTY_WORK + self.parts.len() + 2 * self.picks.len()
    }
}

fn add_part<'a>(ways: &mut [Combination<'a>], part: &'a Keywords) {
    for way in ways {
        if !way.parts.iter().any(|&other| std::ptr::eq(other, part)) {
            way.parts.push(part);
        }
    }
}
