//! The values of `format` that are enforced, as regular expressions.

/// A number from 0 to 255, with no leading zero.
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
/// One of the eight groups of an IPv6 address.
const HEX_GROUP: &str = "[0-9a-fA-F]{1,4}";
/// One of the parts of a host's name, between its dots.
const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";

/// The formats that have an [`expression`].
pub(super) const NAMES: [&str; 10] =
    ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"];

/// Returns an expression for the whole of a string in this format, or `None` if the format is only an annotation.
pub(super) fn expression(format: &str) -> Option<String> {
    Some(match format {
        "date" => date(),
        "time" => time(),
        "date-time" => format!("{}[Tt]{}", date(), time()),
        "duration" => duration(),
        "email" => email(),
        "hostname" => hostname(),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uri" => uri(),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        _ => return None,
    })
}

/// RFC 3339's `full-date`, with only the days that exist.
fn date() -> String {
    let multiple_of_four = "(0[48]|[2468][048]|[13579][26])";
    let leap_year = format!("([0-9]{{2}}{multiple_of_four}|({multiple_of_four}|00)00)");
    let in_every_month = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])";
    let in_longer_months = "(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    format!("([0-9]{{4}}-({in_every_month}|{in_longer_months})|{leap_year}-02-29)")
}

/// RFC 3339's `full-time`. A leap second ends a day in UTC, and is allowed only where it is written in UTC.
fn time() -> String {
    let hour_and_minute = "([01][0-9]|2[0-3]):[0-5][0-9]";
    let fraction = r"(\.[0-9]+)?";
    let ordinary = format!("{hour_and_minute}:[0-5][0-9]{fraction}([Zz]|[+-]{hour_and_minute})");
    format!("({ordinary}|23:59:60{fraction}([Zz]|[+-]00:00))")
}

/// The `duration` of RFC 3339's appendix A, in which the units that are present must be neighbours.
fn duration() -> String {
    let units = |[large, middle, small]: [char; 3]| {
        let from_middle = format!("[0-9]+{middle}([0-9]+{small})?");
        format!("([0-9]+{large}({from_middle})?|{from_middle}|[0-9]+{small})")
    };
    let days = units(['Y', 'M', 'D']);
    let hours = units(['H', 'M', 'S']);
    format!("P({days}(T{hours})?|T{hours}|[0-9]+W)")
}

/// RFC 5321's `Mailbox`, without quoted local parts.
fn email() -> String {
    let atom = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
    format!(r"{atom}(\.{atom})*@({}|\[{}\])", hostname(), ipv4())
}

fn hostname() -> String {
    format!(r"{LABEL}(\.{LABEL})*")
}

fn ipv4() -> String {
    format!(r"({OCTET}\.){{3}}{OCTET}")
}

/// Eight groups, or at most seven with `::` among them. An IPv4 address can stand for the last two.
fn ipv6() -> String {
    let up_to = |count: usize| match count {
        0 => String::new(),
        _ => format!("({HEX_GROUP}(:{HEX_GROUP}){{0,{}}})?", count - 1),
    };
    let mut forms = vec![format!("({HEX_GROUP}:){{7}}{HEX_GROUP}")];
    for before in 0..=7 {
        forms.push(format!("{}::{}", up_to(before), up_to(7 - before)));
    }
    let mut starts = vec![format!("({HEX_GROUP}:){{6}}")];
    for before in 0..=5 {
        starts.push(format!("{}::({HEX_GROUP}:){{0,{}}}", up_to(before), 5 - before));
    }
    format!("({}|({}){})", forms.join("|"), starts.join("|"), ipv4())
}

/// RFC 3986's `URI`.
fn uri() -> String {
    let character =
        |further: &str| format!("([a-zA-Z0-9._~!$&'()*+,;={further}-]|%[0-9a-fA-F]{{2}})");
    let in_path = character(":@");
    let in_query = character(":@/?");
    let host = format!(r"(\[{}\]|{}*)", ipv6(), character(""));
    let authority = format!("({}*@)?{host}(:[0-9]*)?", character(":"));
    let segments = format!("(/{in_path}*)*");
    let place = format!("(//{authority}{segments}|/?({in_path}+{segments})?)");
    format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:{place}(\?{in_query}*)?(#{in_query}*)?")
}
