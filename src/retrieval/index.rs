//! An immutable search index over one catalog.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tracing::info;

use super::bm25::Bm25;
use super::fusion::Scores;
use super::pieces::Verbs;
use super::vectors::{Matrix, Vector};
use super::{Embedder, Persist, VectorCache, document};
use crate::base::digest::Digest;
use crate::catalog::Catalog;

/// Rows read from the cache under one lock.
const READ_ROWS: usize = 1024;
/// Rows embedded between two checks for cancellation, and saved together.
const EMBED_ROWS: usize = 32;
const LARGE_CATALOG: usize = 10_000;
const QUIET_FOR: Duration = Duration::from_millis(500);

pub struct Index {
    catalog: Arc<Catalog>,
    embedder: Arc<Embedder>,
    bm25: Bm25,
    pub(super) verbs: Verbs,
    /// A row for each tool, then one for each example.
    vectors: Matrix,
    /// The tool and position of each example.
    examples: Vec<(usize, usize)>,
}

impl Index {
    /// Embeds what the cache lacks. If `cancelled` turns true it fails soon, and keeps the work done.
    pub fn build(
        catalog: Arc<Catalog>,
        embedder: Arc<Embedder>,
        cache: &VectorCache,
        persist: Persist,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Self> {
        ensure!(cache.identity == embedder.identity(), "the vector cache belongs to another embedding model");
        let tools = catalog.tools().iter().enumerate();
        let examples: Vec<_> =
            tools.flat_map(|(index, tool)| (0..tool.examples.len()).map(move |n| (index, n))).collect();
        let vectors = Matrix::zeros(catalog.len() + examples.len(), embedder.dimensions());
        let bm25 = Bm25::build(catalog.tools().iter().map(|tool| document::fields(tool)));
        let verbs = Verbs::of(&catalog);
        let mut index = Self { catalog, embedder, bm25, verbs, vectors, examples };
        let missing = index.read_cached(cache);
        index.embed(&missing, cache, persist, cancelled)?;
        if index.catalog.len() >= LARGE_CATALOG {
            release_free_memory();
        }
        Ok(index)
    }

    pub fn embedder(&self) -> &Embedder {
        &self.embedder
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    /// The memory that the index holds, apart from the catalog and the embedder.
    pub fn bytes(&self) -> usize {
        self.vectors.bytes() + self.bm25.bytes() + size_of_val(&self.examples[..])
    }

    /// How alike two tools are described: 1 for the same text, about 0 for unrelated ones.
    pub fn similarity(&self, a: usize, b: usize) -> f32 {
        self.embedder.relatedness(self.vectors.cosine(a, b))
    }

    /// For each tool, the most similar other one and its similarity.
    pub fn nearest_tools(&self) -> Result<Vec<(usize, f32)>> {
        let nearest = self.vectors.nearest_rows(self.catalog.len())?.into_iter();
        Ok(nearest.map(|(tool, cosine)| (tool, self.embedder.relatedness(cosine))).collect())
    }

    /// Whether a name or description of the catalog begins with this stem.
    pub fn is_verb(&self, stem: &str) -> bool {
        self.verbs.0.contains(stem)
    }

    /// How well each text matches each tool. The texts are embedded together.
    pub(super) fn scores(&self, texts: &[&str]) -> Result<Vec<Scores>> {
        let score = |(text, vector): (&&str, Vec<f32>)| Scores {
            dense: self.dense_scores(&vector),
            lexical: self.bm25.scores(text),
        };
        Ok(texts.iter().zip(self.embedder.embed_queries(texts)?).map(score).collect())
    }

    /// How near each tool is to a query: by its description, or by its nearest example.
    fn dense_scores(&self, query: &[f32]) -> Vec<f32> {
        let mut scores = self.vectors.scan(&Vector::quantise(query));
        scores.iter_mut().for_each(|score| *score = self.embedder.relatedness(*score));
        let by_example = scores.split_off(self.catalog.len());
        let by_description = if by_example.is_empty() { Vec::new() } else { scores.clone() };
        for (&(tool, _), nearness) in self.examples.iter().zip(by_example) {
            // Any two requests are somewhat alike, so an example is trusted only as far as it is near.
            // A plain maximum would draw requests away from the tools that have no examples.
            let base = by_description[tool];
            scores[tool] = scores[tool].max(base + (nearness - base) * nearness.max(0.0));
        }
        scores
    }

    /// The texts whose mean vector is a row.
    fn passages(&self, row: usize) -> Vec<String> {
        let tools = self.catalog.tools();
        match row.checked_sub(tools.len()).map(|example| self.examples[example]) {
            None => document::passages(&tools[row]),
            Some((tool, position)) => vec![tools[tool].examples[position].clone()],
        }
    }

    /// Returns the rows that are still empty.
    fn read_cached(&mut self, cache: &VectorCache) -> Vec<usize> {
        let rows: Vec<usize> = (0..self.catalog.len() + self.examples.len()).collect();
        let mut missing = Vec::new();
        for rows in rows.chunks(READ_ROWS) {
            let keys: Vec<_> = rows.iter().map(|&row| Digest::of(self.passages(row))).collect();
            for (&row, vector) in rows.iter().zip(cache.get(&keys)) {
                match vector {
                    Some(vector) => self.vectors.set(row, &vector),
                    None => missing.push(row),
                }
            }
        }
        missing
    }

    fn embed(
        &mut self,
        rows: &[usize],
        cache: &VectorCache,
        persist: Persist,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<()> {
        let started = Instant::now();
        let mut bar = None;
        for (step, chunk) in rows.chunks(EMBED_ROWS).enumerate() {
            if cancelled() {
                bail!("indexing the tools was cancelled");
            }
            if persist == Persist::Disk && started.elapsed() > QUIET_FOR {
                bar.get_or_insert_with(|| progress_bar(rows.len())).set_position((step * EMBED_ROWS) as u64);
            }
            let passages: Vec<_> = chunk.iter().map(|&row| self.passages(row)).collect();
            let texts: Vec<&str> = passages.iter().flatten().map(String::as_str).collect();
            let mut vectors = self.embedder.embed_documents(&texts)?.into_iter();
            let mut entries = Vec::new();
            for (&row, passages) in chunk.iter().zip(&passages) {
                let vector = Vector::quantise(&mean(vectors.by_ref().take(passages.len()).collect()));
                self.vectors.set(row, &vector);
                entries.push((Digest::of(passages), vector));
            }
            cache.put(entries, persist);
        }
        Ok(())
    }
}

/// Building leaves megabytes of freed blocks between live ones, which glibc would keep resident.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes no pointer and is thread-safe.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Not rescaled, so that its dot product with a query is the mean of the cosines.
fn mean(vectors: Vec<Vec<f32>>) -> Vec<f32> {
    let component =
        |index: usize| vectors.iter().map(|vector| vector[index]).sum::<f32>() / vectors.len() as f32;
    (0..vectors[0].len()).map(component).collect()
}

/// Clears itself when dropped. Where stderr is no terminal, one line explains the wait.
fn progress_bar(rows: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("Indexing tools {wide_bar} {pos}/{len}, {eta} left");
    let bar = ProgressBar::new(rows as u64).with_style(style.expect("the template is valid"));
    if bar.is_hidden() {
        info!("Indexing {rows} new tools and examples; later starts reuse the result");
    }
    bar
}
