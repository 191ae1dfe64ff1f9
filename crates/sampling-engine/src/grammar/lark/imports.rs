//! The terminals of Lark's module `common`, which is the only one that `%import` knows.

/// Returns the regular expression of the terminal `common.name`, as Lark writes it.
pub(super) fn common_terminal(name: &str) -> Option<&'static str> {
    Some(match name {
        "DIGIT" => "/[0-9]/",
        "HEXDIGIT" => "/[0-9A-Fa-f]/",
        "INT" => "/[0-9]+/",
        "SIGNED_INT" => "/[+-]?[0-9]+/",
        "DECIMAL" => r"/[0-9]+\.[0-9]*|\.[0-9]+/",
        "_EXP" => "/[eE][+-]?[0-9]+/",
        "FLOAT" => r"/[0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?/",
        "SIGNED_FLOAT" => {
            r"/[+-]?([0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)/"
        }
        "NUMBER" => r"/([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?/",
        "SIGNED_NUMBER" => r"/[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?/",
        "ESCAPED_STRING" => r#"/"([^"\\]|\\.)*"/"#,
        "LCASE_LETTER" => "/[a-z]/",
        "UCASE_LETTER" => "/[A-Z]/",
        "LETTER" => "/[A-Za-z]/",
        "WORD" => "/[A-Za-z]+/",
        "CNAME" => "/[A-Za-z_][A-Za-z0-9_]*/",
        "WS_INLINE" => r"/[ \t]+/",
        "WS" => r"/[ \t\f\r\n]+/",
        "CR" => r"/\r/",
        "LF" => r"/\n/",
        "NEWLINE" => r"/(\r?\n)+/",
        "SH_COMMENT" => "/#.*/",
        "CPP_COMMENT" => r"/\/\/.*/",
        "C_COMMENT" => r"/\/\*([^*]|\*+[^*\/])*\*+\//",
        "SQL_COMMENT" => "/--.*/",
        _ => return None,
    })
}
