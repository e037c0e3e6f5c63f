//! The messages of containerd's snapshots API, with the tags of its snapshots.proto.

use std::collections::BTreeMap;

use prost::{Enumeration, Message};
use serde::{Deserialize, Serialize};

/// Each method's path begins with this.
pub const SERVICE: &str = "/containerd.services.snapshots.v1.Snapshots/";

pub type Labels = BTreeMap<String, String>;

/// The request of Prepare and View. Mounts, Remove, Stat and Usage send only the first two fields.
#[derive(Clone, PartialEq, Message)]
pub struct KeyRequest {
    #[prost(string, tag = "1")]
    pub snapshotter: String,
    #[prost(string, tag = "2")]
    pub key: String,
    #[prost(string, tag = "3")]
    pub parent: String,
    #[prost(btree_map = "string, string", tag = "4")]
    pub labels: Labels,
}

#[derive(Clone, PartialEq, Message)]
pub struct CommitRequest {
    #[prost(string, tag = "1")]
    pub snapshotter: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub key: String,
    #[prost(btree_map = "string, string", tag = "4")]
    pub labels: Labels,
    #[prost(string, tag = "5")]
    pub parent: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct UpdateRequest {
    #[prost(string, tag = "1")]
    pub snapshotter: String,
    #[prost(message, required, tag = "2")]
    pub info: Info,
    #[prost(message, required, tag = "3")]
    pub mask: FieldMask,
}

#[derive(Clone, PartialEq, Message)]
pub struct FieldMask {
    #[prost(string, repeated, tag = "1")]
    pub paths: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ListRequest {
    #[prost(string, tag = "1")]
    pub snapshotter: String,
    #[prost(string, repeated, tag = "2")]
    pub filters: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Mounts {
    #[prost(message, repeated, tag = "1")]
    pub mounts: Vec<Mount>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub r#type: String,
    #[prost(string, tag = "2")]
    pub source: String,
    #[prost(string, repeated, tag = "4")]
    pub options: Vec<String>,
}

/// Stat and Update answer with one, which is encoded as a list of one is.
#[derive(Clone, PartialEq, Message)]
pub struct Infos {
    #[prost(message, repeated, tag = "1")]
    pub infos: Vec<Info>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Info {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub parent: String,
    #[prost(enumeration = "Kind", tag = "3")]
    pub kind: i32,
    #[prost(message, required, tag = "4")]
    pub created: Timestamp,
    #[prost(message, required, tag = "5")]
    pub updated: Timestamp,
    #[prost(btree_map = "string, string", tag = "6")]
    pub labels: Labels,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration, Serialize, Deserialize)]
#[repr(i32)]
pub enum Kind {
    Unknown = 0,
    View = 1,
    Active = 2,
    Committed = 3,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Message, Serialize, Deserialize)]
pub struct Timestamp {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
    #[prost(int32, tag = "2")]
    pub nanos: i32,
}

impl Timestamp {
    /// The system's time.
    pub fn now() -> Self {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { seconds: now.as_secs().cast_signed(), nanos: now.subsec_nanos().cast_signed() }
    }
}

#[derive(Clone, Copy, PartialEq, Message, Serialize, Deserialize)]
pub struct Usage {
    #[prost(uint64, tag = "1")]
    pub size: u64,
    #[prost(uint64, tag = "2")]
    pub inodes: u64,
}

/// CRI's PullImageRequest, as far as it names an image and a credential.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct PullRequest {
    #[prost(message, required, tag = "1")]
    pub image: ImageSpec,
    #[prost(message, optional, tag = "2")]
    pub auth: Option<Auth>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageSpec {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct Auth {
    #[prost(string, tag = "1")]
    pub username: String,
    #[prost(string, tag = "2")]
    pub password: String,
    #[prost(string, tag = "3")]
    pub auth: String,
    #[prost(string, tag = "5")]
    pub identity_token: String,
}
