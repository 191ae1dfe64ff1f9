//! The texts that JSON Schemas, structural tags and GBNF's tokens allow, as the masks of a tiny vocabulary show them.

mod combinations;
mod containers;
mod costly_schemas;
mod differential;
mod gbnf_tokens;
mod generated;
mod judge;
mod layout;
mod model;
mod numbers;
mod refusals;
mod strings;
mod tag_dispatch;
mod tag_formats;
mod tag_styles;
mod typical_schemas;
