//! A least-recently-used cache that is bounded by its entries' sizes.

use std::hash::{Hash, RandomState};
use std::num::NonZeroUsize;

use clru::{CLruCache, CLruCacheConfig, WeightScale};

pub struct SizedLru<K, V>(CLruCache<K, (V, usize), RandomState, StatedSize>);

struct StatedSize;

impl<K, V> WeightScale<K, (V, usize)> for StatedSize {
    fn weight(&self, _: &K, (_, size): &(V, usize)) -> usize {
        *size
    }
}

impl<K: Clone + Eq + Hash, V> SizedLru<K, V> {
    pub fn new(max_size: usize) -> Self {
        let capacity = NonZeroUsize::MIN.saturating_add(max_size);
        Self(CLruCache::with_config(CLruCacheConfig::new(capacity).with_scale(StatedSize)))
    }

    /// Evicts the least recently used entries to make room. An entry that is too large by itself is not kept.
    pub fn insert(&mut self, key: K, value: V, size: usize) {
        _ = self.0.put_with_weight(key, (value, size));
    }

    pub fn get(&mut self, key: &K) -> Option<&V> {
        self.0.get(key).map(|(value, _)| value)
    }

    pub fn contains(&self, key: &K) -> bool {
        self.0.contains(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.iter().map(|(key, _)| key)
    }

    pub fn remove(&mut self, key: &K) {
        self.0.pop(key);
    }

    pub fn size(&self) -> usize {
        self.0.weight()
    }
}
