//! systemd's descriptor store, which holds the table while the unit's whole cgroup is gone.
//!
//! It keeps only descriptors with short names. So an entry's name and note go into a file in
//! memory, which is stored last: an entry without one was cut short.

use std::collections::HashMap;
use std::env;
use std::fs::File;
use std::io::{self, IoSlice, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::table::{Kept, Table};

const NOTE: &str = "note";

/// Sends systemd a message. It may have been re-executed, so each has a new connection.
pub fn notify(message: &str, descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let name =
        env::var("NOTIFY_SOCKET").map_err(|_| io::Error::other("systemd did not start it"))?;
    let address = match name.strip_prefix('@') {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&name),
    };
    let socket = UnixDatagram::unbound()?;
    socket.connect_addr(&address?)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let parts = [IoSlice::new(message.as_bytes())];
    Ok(rustix::net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL).map(drop)?)
}

fn label(name: &str, part: impl std::fmt::Display) -> String {
    format!("{}-{part}", &blake3::hash(name.as_bytes()).to_hex()[..32])
}

fn remove(label: &str) -> io::Result<()> {
    notify(&format!("FDSTOREREMOVE=1\nFDNAME={label}"), None)
}

/// Gives systemd an entry's descriptors, and then its note.
pub fn keep(name: &str, kept: &Kept) -> io::Result<()> {
    let mut note = lazuli_engine::sys::memory_file()?;
    note.write_all(&serde_json::to_vec(&(name, &kept.note, kept.descriptors.len()))?)?;
    let numbered = kept.descriptors.iter().enumerate().map(|(n, fd)| (label(name, n), fd.as_fd()));
    numbered.chain([(label(name, NOTE), note.as_fd())]).try_for_each(|(label, descriptor)| {
        // Unless told not to, systemd drops a descriptor that polls with an error.
        notify(&format!("FDSTORE=1\nFDPOLL=0\nFDNAME={label}"), Some(descriptor))
    })
}

/// Takes an entry out of systemd's store, its note first.
pub fn forget(name: &str, kept: &Kept) -> io::Result<()> {
    remove(&label(name, NOTE))?;
    (0..kept.descriptors.len()).try_for_each(|number| remove(&label(name, number)))
}

/// Returns once systemd has acted on all earlier messages.
pub fn catch_up() -> io::Result<()> {
    let (mut reader, writer) = io::pipe()?;
    notify("BARRIER=1", Some(writer.as_fd()))?;
    drop(writer);
    reader.read(&mut [0]).map(drop)
}

/// Returns what the unit's last daemon stored. Call it once, before any descriptor is opened.
pub fn inherit() -> io::Result<Table> {
    let is_ours = env::var("LISTEN_PID").is_ok_and(|pid| pid.parse() == Ok(std::process::id()));
    let labels = env::var("LISTEN_FDNAMES").ok().filter(|_| is_ours).unwrap_or_default();
    let labels = Vec::from_iter(labels.split_terminator(':'));
    let descriptors = crate::sys::adopt_from_systemd(labels.len());
    let mut stored: HashMap<&str, OwnedFd> = labels.iter().copied().zip(descriptors).collect();
    let mut table = Table::new();
    for (_, note) in Vec::from_iter(stored.extract_if(|label, _| label.ends_with(NOTE))) {
        let mut note = File::from(note);
        note.rewind()?;
        let (name, note, count): (String, _, usize) =
            serde_json::from_reader(io::BufReader::new(note))?;
        let descriptors = (0..count).map(|n| stored.remove(&*label(&name, n)).map(Arc::new));
        match descriptors.collect() {
            Some(descriptors) => _ = table.insert(name, Kept { descriptors, note }),
            None => forget(&name, &Kept { descriptors: Vec::new(), note })?,
        }
    }
    stored.keys().try_for_each(|label| remove(label))?;
    Ok(table)
}
