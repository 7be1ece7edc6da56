//! Gathers tools from files and folders, in an order that depends only on their names.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::limits::MAX_TOOLS;
use super::parse::{self, Contents};
use super::tool::Tool;
use crate::base::document;

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_FOLDER_DEPTH: usize = 8;

/// The other files of a benchmark suite. Entries of `servers.json` would pass for tools.
const NOT_CATALOGS: [&str; 2] = ["cases.jsonl", "servers.json"];

struct Source {
    path: PathBuf,
    tools: Vec<Tool>,
}

pub(super) fn tools(paths: &[PathBuf], warnings: &mut Vec<String>) -> Result<Vec<Arc<Tool>>> {
    let mut loader = Loader { sources: Vec::new(), count: 0, warnings };
    for path in paths {
        if path.is_dir() {
            let before = loader.count;
            loader.folder(path, MAX_FOLDER_DEPTH, &mut HashSet::new())?;
            ensure!(loader.count > before, "{} has no .json, .jsonl or .yaml file of tools", path.display());
        } else {
            let contents = read(path)?;
            loader.add(path, contents)?;
        }
    }
    let mut sources = loader.sources;
    name_servers(&mut sources);
    let tools: Vec<_> = sources.into_iter().flat_map(|source| source.tools).map(Arc::new).collect();
    if tools.is_empty() && !paths.is_empty() {
        let paths: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        let reason = warnings.first().map(|warning| format!(" ({warning})")).unwrap_or_default();
        bail!("no tools in {}{reason}", paths.join(", "));
    }
    Ok(tools)
}

struct Loader<'a> {
    sources: Vec<Source>,
    count: usize,
    warnings: &'a mut Vec<String>,
}

impl Loader<'_> {
    fn folder(&mut self, folder: &Path, depth: usize, visited: &mut HashSet<PathBuf>) -> Result<()> {
        let unreadable = || format!("cannot read {}", folder.display());
        if !visited.insert(folder.canonicalize().with_context(unreadable)?) {
            return Ok(());
        }
        ensure!(depth > 0, "{} is more than {MAX_FOLDER_DEPTH} folders deep", folder.display());
        let entries =
            fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> = entries.with_context(unreadable)?;
        paths.sort();
        for path in paths {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with('.') || NOT_CATALOGS.contains(&&*name) {
                continue;
            }
            if path.is_dir() {
                self.folder(&path, depth - 1, visited)?;
            } else if parser_for(&path).is_some() && path.is_file() {
                match read(&path)? {
                    // Some other program's file, as opposed to a catalog with a mistake.
                    Contents { tools, fault: Some(fault), .. } if tools.is_empty() => {
                        self.warnings.push(format!("{} is skipped: {fault:#}", path.display()));
                    }
                    contents => self.add(&path, contents)?,
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, path: &Path, contents: Contents) -> Result<()> {
        let name = path.display();
        if let Some(fault) = contents.fault {
            return Err(fault.context(name.to_string()));
        }
        self.warnings
            .extend(contents.skipped.iter().map(|reason| format!("{name}: {reason}, so it is skipped")));
        if contents.has_next_page {
            self.warnings.push(format!("{name} has a `nextCursor`, so its server has more tools than these"));
        }
        self.count += contents.tools.len();
        ensure!(self.count <= MAX_TOOLS, "{name} takes the catalog over the limit of {MAX_TOOLS} tools");
        self.sources.push(Source { path: path.to_owned(), tools: contents.tools });
        Ok(())
    }
}

fn parser_for(path: &Path) -> Option<fn(&str) -> Result<Contents>> {
    match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
        "json" | "jsonl" | "ndjson" => Some(parse::json),
        "yaml" | "yml" => Some(parse::yaml),
        _ => None,
    }
}

fn read(path: &Path) -> Result<Contents> {
    let text = document::read(path, MAX_FILE_BYTES)?;
    let sniffed = if document::starts_like_json(&text) { parse::json } else { parse::yaml };
    parser_for(path).unwrap_or(sniffed)(&text).with_context(|| path.display().to_string())
}

/// If two files define different tools under one name and no server, each tool gets its file as its server.
fn name_servers(sources: &mut [Source]) {
    let mut first = HashMap::new();
    let mut contested = HashSet::new();
    for source in sources.iter() {
        for tool in source.tools.iter().filter(|tool| tool.server.is_none()) {
            let (path, earlier) = *first.entry(&tool.name).or_insert((&source.path, tool));
            if *path != source.path && !earlier.same_as(tool) {
                contested.insert(tool.name.clone());
            }
        }
    }
    if contested.is_empty() {
        return;
    }
    let paths: Vec<PathBuf> = sources.iter().map(|source| source.path.clone()).collect();
    for source in sources {
        let is_contested = |tool: &&mut Tool| tool.server.is_none() && contested.contains(&tool.name);
        let mut server = None;
        for tool in source.tools.iter_mut().filter(is_contested) {
            *tool = tool.with_server(server.get_or_insert_with(|| server_name(&source.path, &paths)));
        }
    }
}

/// The file's stem; if another file shares that, its folder's name; and failing that, its path.
fn server_name(path: &Path, all: &[PathBuf]) -> String {
    let names: [fn(&Path) -> Option<&OsStr>; 2] = [Path::file_stem, |path| path.parent()?.file_name()];
    let is_unique = |name: &fn(&Path) -> Option<&OsStr>| {
        let mut rivals = all.iter().filter(|other| *other != path && other.file_stem() == path.file_stem());
        rivals.all(|other| name(other) != name(path))
    };
    let name = names.into_iter().filter(is_unique).find_map(|name| name(path));
    name.unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}
