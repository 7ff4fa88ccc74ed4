pub fn html(_: &crate::history::History, _: &[u32]) -> String {
    String::new()
}
