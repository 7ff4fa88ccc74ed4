//! Which of the job's words may be written down: a key or a string may be a token or a user's id.

pub fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_alphabetic() || c.is_ascii_digit() || c == '_')
}

fn is_plain(text: &str, longest: usize, most_digits: usize) -> bool {
    let is_random = |run: &str| {
        let is_mixed = run.chars().skip(1).any(char::is_uppercase) && run.chars().any(char::is_lowercase);
        run.chars().count() > if is_mixed { 9 } else { 16 }
    };
    is_word(text)
        && text.len() <= longest
        && text.bytes().filter(u8::is_ascii_digit).count() <= most_digits
        && !text.split('_').any(is_random)
}

/// The rule for keys: a short word with at most three digits, and no long run of letters, least of all of mixed case.
pub fn is_plain_key(text: &str) -> bool {
    is_plain(text, 24, 3)
}

/// The same with room for a long name or a year. It is for names that were most likely typed into code that is no longer
/// loaded, such as a notebook's earlier cells or a module's top level.
pub fn is_plain_variable(text: &str) -> bool {
    is_plain(text, 64, 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_may_be_tokens_or_ids_are_refused() {
        for key in ["exp_avg", "exp_avg_sq", "state", "LayerNorm", "größe", "conv3_1", "lambda", "KV_CACHE"] {
            assert!(is_plain_key(key), "{key}");
        }
        for key in ["hf_AbCdEfGhIjKlMnOpQrStU", "xQzLmNpRtVw", "AKIAIOSFODNN7EXAMPLE", "user_4821", "a@b.c", "", "7up"]
        {
            assert!(!is_plain_key(key) && (key == "user_4821" || !is_plain_variable(key)), "{key}");
        }
        assert!(is_plain_variable("normalised_training_embeddings_2024"));
    }
}
