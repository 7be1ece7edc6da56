//! Times a very large index for `benches/micro`. It prints figures, so it runs only when asked for.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::vectors::Vector;
use super::*;
use crate::base::digest::Digest;
use crate::catalog::Catalog;
use crate::chat::{Message, Role, parse_messages};
use crate::machine::measure::{cpu_time, resident_bytes};

/// 50,000 generated tools with random vectors, and real queries.
#[test]
#[ignore = "prints timings"]
fn scale() -> Result<()> {
    let embedder = Arc::new(Embedder::load(&crate::models::embedder(None)?)?);
    let folder = tempfile::tempdir()?;
    let paths = [synthetic_tools(folder.path(), &embedder)?];
    let resident_mb = || resident_bytes().map(|bytes| bytes as i64 / 1_000_000).context("no VmRSS");
    let before = resident_mb()?;
    let cache = VectorCache::open_in(folder.path(), &embedder);
    let (index, times) =
        timed(|| Index::build(Arc::new(Catalog::load(&paths)?), embedder, &cache, Persist::Disk, &|| true))?;
    let (grown, own) = (resident_mb()? - before, index.bytes() / 1_000_000);
    println!("reopening: {times:.0?} ms (clock, CPU); {grown} MB more, of which the index is {own}");
    let (mut clock, mut cpu) = (Vec::new(), Vec::new());
    for line in include_str!("../../examples/robot/cases.jsonl").lines() {
        let messages = parse_messages(&serde_json::from_str::<Value>(line)?["messages"])?;
        let (_, times) = timed(|| index.rank(&messages, &RankOptions::default()))?;
        clock.push(times.0);
        cpu.push(times.1);
    }
    println!("median ranking: {:.1?} ms (clock, CPU)", (median(&mut clock), median(&mut cpu)));
    let long = [Message::new(Role::User, "Stop the arm, then read the log. ".repeat(100_000))];
    let (_, times) = timed(|| index.rank(&long, &RankOptions::default()))?;
    println!("a message of 3 MB: {times:.0?} ms (clock, CPU)");
    Ok(())
}

/// The result, with the milliseconds that it took on the clock and on the CPU.
fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, (f64, f64))> {
    let (started, cpu_before) = (Instant::now(), cpu_time());
    let result = work()?;
    Ok((result, (started.elapsed().as_secs_f64() * 1e3, (cpu_time() - cpu_before).as_secs_f64() * 1e3)))
}

/// Writes a catalog in the words of the example suite, and fills the cache for it one tool at a time.
fn synthetic_tools(folder: &Path, embedder: &Embedder) -> Result<PathBuf> {
    let vocabulary: Vec<&str> = words::words(include_str!("../../examples/robot/tools.json")).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let cache = VectorCache::open_in(folder, embedder);
    let (mut text, mut entries) = (String::new(), Vec::new());
    for number in 0..50_000 {
        let mut phrase = |length, joint| {
            (0..length).map(|_| vocabulary[random.usize(..vocabulary.len())]).collect::<Vec<_>>().join(joint)
        };
        let properties: Value = (0..2)
            .map(|_| (phrase(2, "_"), json!({"type": "string", "description": phrase(10, " ")})))
            .collect();
        let required: Vec<_> =
            properties.as_object().into_iter().flat_map(|map| map.keys()).take(1).collect();
        let schema = json!({"type": "object", "properties": properties, "required": required});
        let tool = json!({"name": format!("{}_{number}", phrase(2, "_")), "description": phrase(12, " "), "inputSchema": schema});
        writeln!(text, "{tool}")?;
        let vector: Vec<f32> = (0..embedder.dimensions()).map(|_| (random.f32() - 0.5) / 6.0).collect();
        let key = Digest::of(document::passages(&crate::catalog::Tool::from_value(&tool)?));
        entries.push((key, Vector::quantise(&vector)));
        if entries.len() == 1000 {
            cache.put(std::mem::take(&mut entries), Persist::Disk);
        }
    }
    let path = folder.join("tools.jsonl");
    std::fs::write(&path, text)?;
    Ok(path)
}

fn median(samples: &mut [f64]) -> f64 {
    *samples.select_nth_unstable_by(samples.len() / 2, f64::total_cmp).1
}
