//! Holds the relay's imports to the layers that its `mod.rs` lists.

use std::collections::BTreeMap;
use std::path::Path;

/// The lowest layer comes first.
const LAYERS: [&str; 5] = ["saved", "state", "features", "call", "entry"];

/// A module is known by its path from `relay`.
type Module = Vec<String>;

fn read_sources(folder: &Path, parent: &[String], sources: &mut BTreeMap<Module, String>) {
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let module = if name == "mod" { parent.to_vec() } else { [parent, &[name]].concat() };
        if module.last().is_some_and(|name| name == "tests") {
            continue;
        } else if path.is_dir() {
            read_sources(&path, &module, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = std::fs::read_to_string(&path).unwrap();
            sources.insert(module, source.split("#[cfg(test)]\nmod tests {").next().unwrap().into());
        }
    }
}

/// Gives each path that continues from the start of `text`. One level of braces is expanded.
fn paths_at(text: &str) -> Vec<String> {
    let (path, rest) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && !"_:".contains(c)).unwrap());
    let Some(group) = rest.strip_prefix('{') else { return vec![path.into()] };
    let group = group.split_once('}').unwrap().0;
    assert!(!group.contains('{'), "write nested imports on lines of their own: {path}{{{group}");
    group.split(',').map(str::trim).filter(|item| !item.is_empty()).map(|item| format!("{path}{item}")).collect()
}

/// Gives the modules that each module uses. A module counts as using those that it declares.
fn imports() -> BTreeMap<Module, Vec<Module>> {
    let mut sources = BTreeMap::new();
    read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/relay"), &[], &mut sources);
    let resolve = |start: &[String], path: String| {
        let mut module = start.to_vec();
        for segment in path.split("::") {
            match segment {
                "super" => drop(module.pop()),
                _ => module.push(segment.split(' ').next().unwrap().into()),
            }
        }
        while !sources.contains_key(&module) {
            module.pop();
        }
        module
    };
    let imports_of = |module: &Module, source: &str| {
        let is_child = |other: &&Module| other.split_last().is_some_and(|(_, parent)| parent == module.as_slice());
        let mut used: Vec<Module> = sources.keys().filter(is_child).cloned().collect();
        let parent = &module[..module.len().saturating_sub(1)];
        for (prefix, start) in [("crate::relay::", &[][..]), (" super::", parent)] {
            let paths = source.match_indices(prefix).flat_map(|(index, _)| paths_at(&source[index + prefix.len()..]));
            used.extend(paths.map(|path| resolve(start, path)));
        }
        used
    };
    sources.iter().map(|(module, source)| (module.clone(), imports_of(module, source))).collect()
}

fn layer_of(module: &Module) -> usize {
    let Some(folder) = module.first() else { return LAYERS.len() };
    LAYERS.iter().position(|layer| layer == folder).unwrap_or_else(|| panic!("{folder} is in no layer"))
}

#[test]
fn no_module_imports_from_a_layer_above_its_own() {
    let imports = imports();
    let forward = &imports[&vec!["call".to_owned(), "forward".to_owned()]];
    assert!(forward.contains(&vec!["features".to_owned(), "sync".to_owned()]), "imports were missed: {forward:?}");
    for (module, used) in &imports {
        for other in used {
            assert!(layer_of(other) <= layer_of(module), "{} imports {}", module.join("::"), other.join("::"));
        }
    }
}

#[test]
fn imports_form_no_cycle() {
    let mut left = imports();
    while let Some(leaf) = left.keys().find(|module| left[*module].iter().all(|used| !left.contains_key(used))) {
        left.remove(&leaf.clone());
    }
    assert!(left.is_empty(), "these are in a cycle, or import one that is: {:?}", left.keys());
}
