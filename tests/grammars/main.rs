//! The texts that JSON Schemas, structural tags, Lark and GBNF allow, as the masks of a tiny vocabulary show them.

mod combinations;
mod containers;
mod costly_schemas;
mod differential;
mod gbnf_tokens;
mod generated;
mod judge;
mod lark;
mod layout;
mod model;
mod numbers;
mod refusals;
mod same_text;
mod strings;
mod tag_dispatch;
mod tag_formats;
mod tag_numbers;
mod tag_styles;
mod typical_schemas;
