//! Okapi BM25 (Robertson and Zaragoza, 2009) over an inverted index of precomputed weights.

use std::collections::HashMap;

use super::words::{is_function_word, terms, words};

const K1: f32 = 2.0;
const B: f32 = 0.9;
/// Scores are scaled by the best one, but by no less than this many unique terms would earn. Otherwise one
/// chance word in a paraphrase would count as a perfect match.
const FULL_MATCH_TERMS: f32 = 4.0;

pub(super) struct Bm25 {
    ids: HashMap<String, usize>,
    /// For each term, the documents that hold it and what it adds to their scores.
    postings: Vec<Vec<(u32, f32)>>,
    documents: usize,
}

impl Bm25 {
    /// Each document is a list of texts, each with how many times its words count.
    pub fn build<'a>(documents: impl Iterator<Item = Vec<(&'a str, f32)>>) -> Self {
        let mut index = Self { ids: HashMap::new(), postings: Vec::new(), documents: 0 };
        // Stemming is the costly step, and a catalog repeats few words many times.
        let mut known: HashMap<&str, Vec<usize>> = HashMap::new();
        let mut lengths = Vec::new();
        for (document, fields) in (0..).zip(documents) {
            let mut length = 0.0;
            for (word, weight) in
                fields.into_iter().flat_map(|(text, weight)| words(text).map(move |word| (word, weight)))
            {
                for &id in known.entry(word).or_insert_with(|| index.intern(word)).iter() {
                    length += weight;
                    match index.postings[id].last_mut() {
                        Some((last, count)) if *last == document => *count += weight,
                        _ => index.postings[id].push((document, weight)),
                    }
                }
            }
            lengths.push(length);
        }
        index.weigh(&lengths);
        index
    }

    fn intern(&mut self, word: &str) -> Vec<usize> {
        let new_id = |postings: &mut Vec<_>| {
            postings.push(Vec::new());
            postings.len() - 1
        };
        let ids = terms(word).into_iter();
        ids.map(|term| *self.ids.entry(term).or_insert_with(|| new_id(&mut self.postings))).collect()
    }

    /// Replaces each count with its share of the score.
    fn weigh(&mut self, lengths: &[f32]) {
        self.documents = lengths.len();
        let mean_length = lengths.iter().sum::<f32>() / lengths.len() as f32;
        for list in &mut self.postings {
            let idf = idf(list.len(), lengths.len());
            for (document, count) in list.iter_mut() {
                let damping = K1 * (1.0 - B + B * lengths[*document as usize] / mean_length);
                *count = idf * *count * (K1 + 1.0) / (*count + damping);
            }
            list.shrink_to_fit();
        }
    }

    /// The score of every document, from 0 to 1. A term counts once, however often the query repeats it.
    pub fn scores(&self, query: &str) -> Vec<f32> {
        let terms = words(query).filter(|word| !is_function_word(word)).flat_map(terms);
        let mut ids: Vec<usize> = terms.filter_map(|term| self.ids.get(&term).copied()).collect();
        ids.sort_unstable();
        ids.dedup();
        let mut scores = vec![0.0; self.documents];
        for &(document, weight) in ids.iter().flat_map(|&id| &self.postings[id]) {
            scores[document as usize] += weight;
        }
        let full_match = scores.iter().copied().fold(FULL_MATCH_TERMS * idf(1, self.documents), f32::max);
        scores.iter_mut().for_each(|score| *score /= full_match);
        scores
    }

    pub fn bytes(&self) -> usize {
        let terms: usize = self.ids.keys().map(|term| term.len() + size_of::<(String, usize)>()).sum();
        terms + self.postings.iter().map(|list| size_of_val(list) + size_of_val(&list[..])).sum::<usize>()
    }
}

/// The weight of a term that `holders` of all the documents have.
fn idf(holders: usize, documents: usize) -> f32 {
    ((documents as f32 + 1.0) / (holders as f32 + 0.5)).ln()
}
