//! How transformers' tensors correspond to those of a GGUF file.

/// The name of the token embeddings in a GGUF file.
pub const EMBEDDING: &str = "token_embd.weight";
/// The name of the LM head in a GGUF file.
pub const OUTPUT: &str = "output.weight";

/// The parts of a layer that have the same pair of names in every architecture.
const PARTS: [(&str, &str); 10] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];
const LATER_NORMS: &[(&str, &str)] = &[("post_attention_layernorm", "ffn_norm")];
const LATER_NORMS_OF_GEMMA: &[(&str, &str)] = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

/// Returns transformers' name and GGUF's for each tensor that a model with this many `layers` could have.
pub fn of_tensors(architecture: &str, layers: usize) -> Vec<(String, String)> {
    let outer = [
        ("model.embed_tokens.weight", EMBEDDING),
        ("model.norm.weight", "output_norm.weight"),
        ("lm_head.weight", OUTPUT),
    ];
    let mut names =
        Vec::from(outer.map(|(name, gguf_name)| (name.to_owned(), gguf_name.to_owned())));
    let later_norms = if architecture == "gemma3" { LATER_NORMS_OF_GEMMA } else { LATER_NORMS };
    for layer in 0..layers {
        for (part, gguf_part) in PARTS.iter().chain(later_norms) {
            names.extend(["weight", "bias"].map(|kind| {
                (
                    format!("model.layers.{layer}.{part}.{kind}"),
                    format!("blk.{layer}.{gguf_part}.{kind}"),
                )
            }));
        }
    }
    names
}

/// Returns what a GGUF file adds to each value of transformers' tensor `name`. Gemma's norms multiply by 1 + w, and its
/// files store that sum.
pub fn shift_of(architecture: &str, name: &str) -> f64 {
    if architecture == "gemma3" && name.ends_with("norm.weight") { 1.0 } else { 0.0 }
}
