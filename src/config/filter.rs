//! Matches tools against the names and globs of `allow_tools` and `deny_tools`.

use globset::{Glob, GlobSet};

#[derive(Clone, Debug)]
pub struct ToolFilter {
    patterns: Vec<String>,
    globs: GlobSet,
}

impl ToolFilter {
    pub fn new(patterns: Vec<String>) -> Result<Self, globset::Error> {
        let globs = patterns.iter().map(|pattern| Glob::new(pattern)).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { globs: GlobSet::new(globs)?, patterns })
    }

    pub fn matches(&self, tool: &str) -> bool {
        self.globs.is_match(tool)
    }

    pub fn patterns(&self) -> &[String] {
        &self.patterns
    }
}

impl PartialEq for ToolFilter {
    fn eq(&self, other: &Self) -> bool {
        self.patterns == other.patterns
    }
}
