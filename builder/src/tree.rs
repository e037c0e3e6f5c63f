//! Applies layers, lowest first, to one tree, by the rules in docs/format.md.

use std::collections::BTreeMap;

use crate::entry::{Attributes, Entry, Kind, components, split_name};
use crate::error::{Fault, shown};
use crate::limits;
use crate::part::Place;

pub type NodeId = usize;
pub const ROOT: NodeId = 0;

/// A file's chunks, as one part places them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chunks<'a> {
    pub part: usize,
    pub places: &'a [Place],
}

#[derive(Debug)]
pub struct Node<'a> {
    pub kind: &'a Kind,
    pub attributes: &'a Attributes,
    pub chunks: Chunks<'a>,
    children: BTreeMap<&'a [u8], Child>,
    /// The layer in which a whiteout last removed all lower entries beneath this directory.
    cleared_in: usize,
}

#[derive(Clone, Copy, Debug)]
struct Child {
    node: NodeId,
    /// The last layer with an entry at or beneath this name. Its own whiteouts spare the name.
    layer: usize,
}

/// Removed nodes stay in the arena, out of reach of the root.
#[derive(Debug)]
pub struct Tree<'a> {
    nodes: Vec<Node<'a>>,
    implied: &'a Attributes,
    implied_directories: u64,
    layer: usize,
}

/// A path with no symlink in it: each name, and its node if there is one.
type Resolved<'a> = Vec<(&'a [u8], Option<NodeId>)>;

impl<'a> Node<'a> {
    fn new(kind: &'a Kind, attributes: &'a Attributes, chunks: Chunks<'a>) -> Self {
        Self { kind, attributes, chunks, children: BTreeMap::new(), cleared_in: 0 }
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.kind, Kind::Directory)
    }

    /// In the order of their names.
    pub fn children(&self) -> impl Iterator<Item = (&'a [u8], NodeId)> {
        self.children.iter().map(|(name, child)| (*name, child.node))
    }
}

impl<'a> Tree<'a> {
    /// Directories that no entry describes get the `implied` attributes.
    pub fn new(implied: &'a Attributes) -> Self {
        let root = Node::new(&Kind::Directory, implied, Chunks::default());
        Self { nodes: vec![root], implied, implied_directories: 0, layer: 0 }
    }

    pub fn nodes(&self) -> &[Node<'a>] {
        &self.nodes
    }

    /// Returns the new layer's number, from 0.
    pub fn begin_layer(&mut self) -> usize {
        self.layer += 1;
        self.layer - 1
    }

    pub fn apply(&mut self, entry: &'a Entry, chunks: Chunks<'a>) -> Result<(), Fault> {
        let (directory, name) = split_name(&entry.path);
        if name.is_empty() {
            self.nodes[ROOT].attributes = &entry.attributes;
            return Ok(());
        }
        let parents = self.resolve(directory)?;
        let existing = self.child(end_of(&parents), name);
        let node = match (&entry.kind, existing) {
            (Kind::Opaque, _) => {
                self.clear(end_of(&parents));
                return Ok(());
            }
            (Kind::Whiteout(hidden), _) => {
                self.hide(end_of(&parents), hidden);
                return Ok(());
            }
            (Kind::HardLink(target), _) => self
                .find(target)?
                .filter(|&node| !self.nodes[node].is_directory())
                .ok_or_else(|| Fault::LinkTarget(shown(target)))?,
            (Kind::Directory, Some(node)) if self.nodes[node].is_directory() => {
                self.nodes[node].attributes = &entry.attributes;
                node
            }
            (kind, _) => self.add(Node::new(kind, &entry.attributes, chunks)),
        };
        // Symbolic links among the parents can make a path much longer than the entry spells it.
        let parents_len: usize = parents.iter().map(|(parent, _)| parent.len() + 1).sum();
        limits::PATH_BYTES.check((parents_len + name.len()) as u64)?;
        let parent = self.make_directories(&parents)?;
        self.link(parent, name, node)
    }

    /// Looks up a clean path, following every symlink but one at its end.
    pub fn find(&self, path: &[u8]) -> Result<Option<NodeId>, Fault> {
        match split_name(path) {
            (_, b"") => Ok(Some(ROOT)),
            (directory, name) => Ok(self.child(end_of(&self.resolve(directory)?), name)),
        }
    }

    fn child(&self, parent: Option<NodeId>, name: &[u8]) -> Option<NodeId> {
        Some(self.nodes[parent?].children.get(name)?.node)
    }

    /// Follows symlinks as a process confined to the image would. Missing names are kept as they are.
    fn resolve<'p>(&self, path: &'p [u8]) -> Result<Resolved<'p>, Fault>
    where
        'a: 'p,
    {
        let mut resolved = Resolved::new();
        let mut pending: Vec<_> = components(path).rev().collect();
        let mut followed = 0;
        while let Some(name) = pending.pop() {
            if name == b".." {
                resolved.pop();
                continue;
            }
            let node = self.child(end_of(&resolved), name);
            if let Some(Kind::Symlink(target)) = node.map(|node| self.nodes[node].kind) {
                followed += 1;
                limits::SYMLINKS.check(followed)?;
                if target.starts_with(b"/") {
                    resolved.clear();
                }
                pending.extend(components(target).rev());
            } else {
                resolved.push((name, node));
            }
        }
        Ok(resolved)
    }

    fn make_directories(&mut self, path: &Resolved<'a>) -> Result<NodeId, Fault> {
        limits::DEPTH.check(path.len() as u64)?;
        path.iter().try_fold(ROOT, |parent, &(name, node)| {
            let node = match node {
                Some(node) if self.nodes[node].is_directory() => node,
                Some(_) => return Err(Fault::NotADirectory),
                None => self.add_implied_directory()?,
            };
            self.link(parent, name, node)?;
            Ok(node)
        })
    }

    fn add_implied_directory(&mut self) -> Result<NodeId, Fault> {
        self.implied_directories += 1;
        limits::IMPLIED_DIRECTORIES.check(self.implied_directories)?;
        Ok(self.add(Node::new(&Kind::Directory, self.implied, Chunks::default())))
    }

    fn add(&mut self, node: Node<'a>) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn link(&mut self, parent: NodeId, name: &'a [u8], node: NodeId) -> Result<(), Fault> {
        limits::NAME_BYTES.check(name.len() as u64)?;
        self.nodes[parent].children.insert(name, Child { node, layer: self.layer });
        Ok(())
    }

    fn hide(&mut self, parent: Option<NodeId>, name: &[u8]) {
        let Some(parent) = parent else { return };
        let children = &mut self.nodes[parent].children;
        match children.get(name).copied() {
            Some(child) if child.layer == self.layer => self.clear(Some(child.node)),
            _ => drop(children.remove(name)),
        }
    }

    /// Removes all that lower layers put beneath `directory`.
    fn clear(&mut self, directory: Option<NodeId>) {
        let mut pending = Vec::from_iter(directory);
        while let Some(node) = pending.pop() {
            let node = &mut self.nodes[node];
            // Once is enough, and keeps a layer full of markers from taking quadratic time.
            if std::mem::replace(&mut node.cleared_in, self.layer) != self.layer {
                node.children.retain(|_, child| child.layer == self.layer);
                pending.extend(node.children().map(|(_, child)| child));
            }
        }
    }
}

fn end_of(path: &Resolved) -> Option<NodeId> {
    path.last().map_or(Some(ROOT), |&(_, node)| node)
}
