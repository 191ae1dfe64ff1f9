//! Makes minijinja behave like the Jinja2 environment of transformers, which templates are written for.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, Serde, StringInput, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};

use super::printing;

/// The text that the template `source` gives for an object of `variables`.
pub(super) fn render(source: &str, variables: &serde_json::Value) -> Result<String, Error> {
    // Jinja2 reads every kind of line break in a template as `\n`.
    let source = without_generation_tags(source.replace("\r\n", "\n").replace('\r', "\n"));
    environment()?.render_str(&source, Serde(variables))
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);

    environment.add_function("raise_exception", |message: String| Err::<(), _>(error(message)));
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(error)
    });

    environment.set_formatter(|out, _, value| Ok(out.write_str(&printing::to_text(value)?)?));
    environment.add_filter("string", printing::to_text);
    environment.add_filter("tojson", printing::to_json);
    environment.add_filter("format", format);
    environment.add_filter("indent", indent);

    // minijinja can iterate over none, which Python cannot.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // To Jinja2, a sequence is anything that has a length and can be indexed. That includes a
    // slice or a sum of lists, which minijinja only counts as iterable.
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    Ok(environment)
}

/// minijinja's filter, with lists and maps written as Python writes them.
fn format(state: &mut State, pattern: &Value, values: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let printed = values.0.into_iter().map(|value| match value.kind() {
        ValueKind::Seq | ValueKind::Map if !value.is_kwargs() => {
            printing::to_text(&value).map(|text| Value::from(text).into())
        }
        _ => Ok(value),
    });
    filters::format(state, pattern, Rest(printed.collect::<Result<_, _>>()?))
}

/// minijinja's filter drops a last line break, which Jinja2's keeps. So it is given one to drop.
fn indent(state: &State, text: String, options: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let (text, options) = (Value::from(text + "\n"), options.into_values());
    let (width, first, blank, named) = from_args(&options)?;
    filters::indent(StringInput::new(state, &text)?, width, first, blank, named)
}

/// Turns each `{% generation %}` block, which only marks the assistant's text for training, into
/// a `{% with %}` block, which has the same scope and trims the same white space.
///
/// The tags are found by the parser's errors, so that one inside a string is left as it is.
fn without_generation_tags(mut source: String) -> String {
    let parser = Environment::new();
    while let Some(place) = parser.template_from_str(&source).err().and_then(|error| error.range())
    {
        match source.get(place.clone()) {
            Some("generation") => source.replace_range(place, "with"),
            Some("endgeneration") => source.replace_range(place, "endwith"),
            _ => break,
        }
    }
    source
}

fn error(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
