//! Messages between the host and the guest's first process, over one virtio serial port.

use std::env::VarError;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;

use lazuli_client::OpenImage;
use lazuli_engine::Holder;
use lazuli_rafs::Trace;
use lazuli_runner::Settings;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use zerocopy::TryFromBytes;

use super::{Error, Result};

/// Input and output go in messages of at most this size.
pub const CHUNK_SIZE: usize = 64 << 10;
/// No message is larger than the job may be.
const MAX_MESSAGE_SIZE: u32 = 32 << 20;

/// The first byte of a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Kind {
    // From the guest
    Hello,
    /// The first also says that the command runs.
    WantsInput,
    Output,
    Errors,
    Exit,
    Failure,
    // From the host
    Job,
    /// An empty one ends the input.
    Input,
    Signal,
    /// Nobody reads `Output` or `Errors` any more.
    Close,
}

/// One end of the serial port between host and guest.
pub struct Port {
    file: File,
    sending: Mutex<()>,
}

impl Port {
    pub fn new(descriptor: OwnedFd) -> Self {
        Self { file: descriptor.into(), sending: Mutex::default() }
    }

    /// Sends one message whole, even if other threads send too.
    pub fn send(&self, kind: Kind, bytes: &[u8]) -> io::Result<()> {
        let _sending = self.sending.lock();
        (&self.file)
            .write_all(&[&[kind as u8], &(bytes.len() as u32).to_le_bytes()[..], bytes].concat())
    }

    /// Waits for the next message.
    pub fn receive(&self) -> io::Result<(Kind, Vec<u8>)> {
        let mut header = [0; 5];
        (&self.file).read_exact(&mut header)?;
        let [kind, len @ ..] = header;
        let (Ok(kind), len @ ..=MAX_MESSAGE_SIZE) =
            (Kind::try_read_from_bytes(&[kind]), u32::from_le_bytes(len))
        else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let mut bytes = vec![0; len as usize];
        (&self.file).read_exact(&mut bytes).map(|()| (kind, bytes))
    }
}

/// What the guest is to run. It looks up the user itself, in the image's files.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub config: String,
    /// The pages to load before the command starts.
    pub pack: Option<Trace>,
    entrypoint: Option<String>,
    env: Vec<String>,
    user: Option<String>,
    workdir: Option<String>,
    command: Vec<String>,
}

impl Job {
    pub fn new(image: &mut OpenImage, settings: &Settings) -> Result<Self> {
        let Settings { entrypoint, env, user, workdir, command, .. } = settings.clone();
        let with_value = |name: String| match std::env::var(&name) {
            Ok(value) if !name.contains('=') => Ok(format!("{name}={value}")),
            Err(VarError::NotUnicode(_)) => Err(Error::Environment(name)),
            _ => Ok(name),
        };
        let env = env.into_iter().map(with_value).collect::<Result<_>>()?;
        let is_streamed = image.info.pack.as_ref().is_some_and(|pack| pack.streamed);
        let pack = is_streamed.then(|| image.pack_contents()).transpose()?;
        Ok(Self {
            config: image.info.config.clone(),
            pack,
            entrypoint,
            env,
            user,
            workdir,
            command,
        })
    }

    /// The settings as a container on the host would have them.
    pub fn into_settings(self) -> Settings {
        let Self { entrypoint, env, user, workdir, command, .. } = self;
        Settings { entrypoint, env, user, workdir, command, ..Settings::default() }
    }
}
