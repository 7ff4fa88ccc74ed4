//! The plain data of a pickle, packed: a value is four bytes, equal texts and equal lists are kept once, and a
//! dictionary keeps only the keys that will be asked for.

use std::{hash::BuildHasher, rc::Rc};

use anyhow::{bail, ensure};
use rustc_hash::{FxBuildHasher, FxHashMap};

/// No name or path needs more. The rest of a text is dropped.
const LONGEST_TEXT: usize = 1024;
const INDEX_BITS: u32 = 29;
const INDEX: u32 = (1 << INDEX_BITS) - 1;

/// A kind in the top three bits, and a number or an index in the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(u32);

#[derive(Clone, Copy)]
enum Kind {
    SmallNumber = 1,
    LargeNumber,
    Text,
    List,
    Dict,
}

impl Value {
    /// What a snapshot's reader has no use for: `None`, floats, bytes, sets and negative numbers.
    pub const OTHER: Self = Self(0);

    fn new(kind: Kind, index: usize) -> Self {
        Self((kind as u32) << INDEX_BITS | index as u32 & INDEX)
    }

    fn index_if(self, kind: Kind) -> Option<usize> {
        (self.0 >> INDEX_BITS == kind as u32).then_some((self.0 & INDEX) as usize)
    }
}

/// Where a container's items are. Lists with equal spans are equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    start: u32,
    length: u32,
}

impl Span {
    /// As `length`, says that `start` is an index into `Values::grown`.
    const GROWN: u32 = u32::MAX;
}

pub struct Values {
    /// The first texts are the wanted keys.
    keys: usize,
    texts: Vec<Rc<[u8]>>,
    text_ids: FxHashMap<Rc<[u8]>, Value>,
    numbers: Vec<u64>,
    containers: Vec<Span>,
    /// For each container: how many levels of them it has inside.
    depths: Vec<u8>,
    /// A dictionary's are its keys and values in turn.
    items: Vec<Value>,
    /// The items of containers that were filled in more than one step.
    grown: Vec<Vec<Value>>,
    /// The first list that was filled with the items that have each hash.
    lists_by_hash: FxHashMap<u64, (Span, u8)>,
    /// What the texts and the grown containers take.
    elsewhere: usize,
}

impl Values {
    /// Indexes stay within their bits for as long as `bytes` is under this.
    pub const MOST_BYTES: usize = 3 << 30;

    pub fn with_keys(keys: &[&str]) -> Self {
        let mut values = Self {
            keys: keys.len(),
            texts: Vec::new(),
            text_ids: FxHashMap::default(),
            numbers: Vec::new(),
            containers: Vec::new(),
            depths: Vec::new(),
            items: Vec::new(),
            grown: Vec::new(),
            lists_by_hash: FxHashMap::default(),
            elsewhere: 0,
        };
        for key in keys {
            values.add_text(key.as_bytes());
        }
        values
    }

    /// About how much memory they take.
    pub fn bytes(&self) -> usize {
        let tables = size_of_val(&*self.numbers) + size_of_val(&*self.containers) + size_of_val(&*self.items);
        tables + self.lists_by_hash.capacity() * size_of::<(u64, (Span, u8))>() + self.depths.len() + self.elsewhere
    }

    pub fn container_count(&self) -> usize {
        self.containers.len()
    }

    pub fn add_number(&mut self, number: u64) -> Value {
        if number <= INDEX.into() {
            return Value::new(Kind::SmallNumber, number as usize);
        }
        self.numbers.push(number);
        Value::new(Kind::LargeNumber, self.numbers.len() - 1)
    }

    pub fn add_text(&mut self, text: &[u8]) -> Value {
        const OVERHEAD: usize = 96;
        let text = &text[..text.len().min(LONGEST_TEXT)];
        if let Some(&known) = self.text_ids.get(text) {
            return known;
        }
        let (value, text) = (Value::new(Kind::Text, self.texts.len()), Rc::<[u8]>::from(text));
        self.elsewhere += text.len() + OVERHEAD;
        self.texts.push(Rc::clone(&text));
        self.text_ids.insert(text, value);
        value
    }

    /// Tuples are lists too.
    pub fn add_list(&mut self) -> Value {
        self.add_container(Kind::List)
    }

    pub fn add_dict(&mut self) -> Value {
        self.add_container(Kind::Dict)
    }

    fn add_container(&mut self, kind: Kind) -> Value {
        self.containers.push(Span::default());
        self.depths.push(0);
        Value::new(kind, self.containers.len() - 1)
    }

    pub fn append(&mut self, list: Value, items: &[Value]) -> anyhow::Result<()> {
        let Some(index) = list.index_if(Kind::List) else { bail!("items are added to what is not a list") };
        if self.containers[index].length > 0 {
            self.deepen(index, items);
            self.extend(index, items);
            return Ok(());
        }
        let hash = FxBuildHasher.hash_one(items);
        match self.lists_by_hash.get(&hash) {
            Some(&known) if self.items_at(known.0) == items => (self.containers[index], self.depths[index]) = known,
            _ => {
                self.deepen(index, items);
                self.extend(index, items);
                self.lists_by_hash.insert(hash, (self.containers[index], self.depths[index]));
            }
        }
        Ok(())
    }

    /// `pairs` is keys and values in turn. It is left in disorder.
    pub fn insert(&mut self, dict: Value, pairs: &mut [Value]) -> anyhow::Result<()> {
        let Some(index) = dict.index_if(Kind::Dict) else { bail!("keys are set in what is not a dictionary") };
        ensure!(pairs.len().is_multiple_of(2), "a key has no value");
        self.deepen(index, pairs);
        let mut kept = 0;
        for at in (0..pairs.len()).step_by(2) {
            if pairs[at].index_if(Kind::Text).is_some_and(|text| text < self.keys) {
                (pairs[kept], pairs[kept + 1]) = (pairs[at], pairs[at + 1]);
                kept += 2;
            }
        }
        self.extend(index, &pairs[..kept]);
        // This keeps every look-up short.
        ensure!(self.items_at(self.containers[index]).len() <= 2 * self.keys, "a dictionary repeats its keys");
        Ok(())
    }

    fn deepen(&mut self, container: usize, items: &[Value]) {
        self.depths[container] = items.iter().map(|&item| self.depth(item)).fold(self.depths[container], u8::max);
    }

    fn extend(&mut self, container: usize, items: &[Value]) {
        let span = self.containers[container];
        match span.length {
            _ if items.is_empty() => {}
            0 => {
                self.containers[container] = Span { start: self.items.len() as u32, length: items.len() as u32 };
                self.items.extend_from_slice(items);
            }
            Span::GROWN => {
                self.elsewhere += 2 * size_of_val(items);
                self.grown[span.start as usize].extend_from_slice(items);
            }
            _ => {
                let whole = [self.items_at(span), items].concat();
                self.elsewhere += 2 * (size_of_val(&whole) + size_of_val(&*whole));
                self.containers[container] = Span { start: self.grown.len() as u32, length: Span::GROWN };
                self.grown.push(whole);
            }
        }
    }

    /// 0 for what is no container, and 1 for one that holds none.
    pub fn depth(&self, value: Value) -> u8 {
        let container = value.index_if(Kind::List).or(value.index_if(Kind::Dict));
        container.map_or(0, |index| self.depths[index].saturating_add(1))
    }

    pub fn number(&self, value: Value) -> Option<u64> {
        let large = || value.index_if(Kind::LargeNumber).map(|index| self.numbers[index]);
        value.index_if(Kind::SmallNumber).map(|number| number as u64).or_else(large)
    }

    pub fn text(&self, value: Value) -> Option<&[u8]> {
        value.index_if(Kind::Text).map(|index| &*self.texts[index])
    }

    pub fn span(&self, list: Value) -> Option<Span> {
        list.index_if(Kind::List).map(|index| self.containers[index])
    }

    pub fn list(&self, list: Value) -> Option<&[Value]> {
        self.span(list).map(|span| self.items_at(span))
    }

    /// `key` is an index into those given to `with_keys`.
    pub fn get(&self, dict: Value, key: usize) -> Option<Value> {
        let (pairs, _) = self.items_at(self.containers[dict.index_if(Kind::Dict)?]).as_chunks();
        pairs.iter().rfind(|[found, _]| *found == Value::new(Kind::Text, key)).map(|[_, value]| *value)
    }

    pub fn items_at(&self, Span { start, length }: Span) -> &[Value] {
        match length {
            Span::GROWN => &self.grown[start as usize],
            _ => &self.items[start as usize..][..length as usize],
        }
    }
}
