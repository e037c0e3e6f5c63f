//! Finding paths in the tree, and visiting all of them.

use crate::layout::{Dirent, MAX_DEPTH};
use crate::{Bootstrap, Error, Inode, Kind, Result};

/// Linux's limit.
const MAX_SYMLINKS: usize = 40;

impl Bootstrap {
    /// Looks up `path` as a process would whose root is the image's: links never lead outside it.
    pub fn resolve(&self, path: &[u8], follow_last: bool) -> Result<Inode<'_>> {
        let fail =
            |problem| Error::Path { path: String::from_utf8_lossy(path).into_owned(), problem };
        // Only a link's target needs a list, so most paths need no allocation.
        let mut given = components(path).peekable();
        let mut linked = Vec::new();
        let mut current = self.root()?;
        let mut symlinks = 0;
        while let Some(name) = linked.pop().or_else(|| given.next()) {
            if current.kind != Kind::Directory {
                return Err(fail("not a directory"));
            }
            if name == b"." {
                continue;
            }
            let entry = current
                .lookup(name)?
                .ok_or_else(|| fail("no such file or directory in the image"))?;
            let inode = self.inode(entry.nid)?;
            if inode.kind != Kind::Symlink
                || (!follow_last && linked.is_empty() && given.peek().is_none())
            {
                current = inode;
                continue;
            }
            symlinks += 1;
            if symlinks > MAX_SYMLINKS {
                return Err(fail("too many levels of symbolic links"));
            }
            let target = inode.symlink_target()?;
            if target.starts_with(b"/") {
                current = self.root()?;
            }
            linked.extend(components(target).rev());
        }
        Ok(current)
    }

    /// Calls `visit` with the absolute path of everything below the root, parents first, in name order.
    pub fn walk<'a, E: From<Error>>(
        &'a self,
        visit: impl FnMut(&[u8], &Inode<'a>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.root()?.walk(visit)
    }
}

impl<'a> Inode<'a> {
    /// As [`Bootstrap::walk`], with this directory for the root.
    pub fn walk<E: From<Error>>(
        &self,
        mut visit: impl FnMut(&[u8], &Inode<'a>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        // A tree cannot have more entries than fit in the file, so this ends cycles.
        let mut budget = self.bootstrap.bytes().len() / size_of::<Dirent>();
        let mut path = Vec::new();
        let mut open = vec![(self.entries(), 0)];
        while let Some((entries, path_len)) = open.last_mut() {
            let Some(entry) = entries.next().transpose()? else {
                open.pop();
                continue;
            };
            budget = budget
                .checked_sub(1)
                .ok_or_else(|| Error::Malformed("its directories overlap".into()))?;
            if entry.is_dot() {
                continue;
            }
            path.truncate(*path_len);
            path.push(b'/');
            path.extend_from_slice(entry.name);
            let inode = self.bootstrap.inode(entry.nid)?;
            visit(&path, &inode)?;
            if inode.kind == Kind::Directory {
                // The deepest entry may be an empty directory.
                if open.len() > MAX_DEPTH + 1 {
                    return Err(Error::TooLarge {
                        what: "the depth of directories",
                        limit: MAX_DEPTH as u64,
                    }
                    .into());
                }
                open.push((inode.entries(), path.len()));
            }
        }
        Ok(())
    }
}

fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}
