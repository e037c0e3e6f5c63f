//! What containerd's snapshot test suite asks of a snapshotter, over gRPC.

use lazuli_node::rpc::{Result, labels, shell_in};
use lazuli_node::{Snapshots, busybox};
use lazuli_smoke::layers::{Item, Layer};
use lazuli_smoke::link::Profile;
use lazuli_snapshotter::api::{FieldMask, Info, Infos, Kind, Labels, UpdateRequest};
use rustix::process::Signal;
use tonic::Code;

use crate::common::{Remote, wait_until};
use crate::{assert_fails, daemon, push_plain};

fn code<T>(result: Result<T>) -> Code {
    result.map_or_else(|error| error.code(), |_| Code::Ok)
}

fn add_layer(snapshots: &Snapshots, name: &str, parent: &str, script: &str) {
    shell_in(&snapshots.prepare("work", parent).unwrap(), script).unwrap();
    snapshots.commit(name, "work", Labels::new()).unwrap();
}

fn look(snapshots: &Snapshots, name: &str, script: &str) -> String {
    let seen = shell_in(&snapshots.view("look", name).unwrap(), script).unwrap();
    snapshots.remove("look").unwrap();
    seen
}

#[test]
fn snapshots_change_state_as_containerd_expects() {
    let mut node = daemon("");
    let s = node.snapshotter();
    let first = s.open("Prepare", "a", "", labels(&[("old", "1")])).unwrap();
    assert_eq!(s.open("Mounts", "a", "", Labels::new()).unwrap(), first);
    assert_eq!(
        shell_in(&first, "ls -A; stat -c '%a %u' .; head -c 40960 /dev/urandom > f; ln f g")
            .unwrap(),
        "755 0\n"
    );
    let usage = s.usage("a").unwrap();
    assert!(usage.inodes == 2 && (40960..50000).contains(&usage.size), "{usage:?}");
    assert_eq!(s.stat("a").unwrap().kind(), Kind::Active);
    assert_eq!([code(s.prepare("a", "")), code(s.view("a", ""))], [Code::AlreadyExists; 2]);
    assert_eq!(code(s.prepare("b", "a")), Code::InvalidArgument);
    assert_eq!(
        [code(s.prepare("b", "none")), code(s.remove("none")), code(s.usage("none"))],
        [Code::NotFound; 3]
    );

    s.commit("base", "a", labels(&[("new", "1")])).unwrap();
    assert_eq!(
        [code(s.stat("a")), code(s.commit("again", "a", Labels::new()))],
        [Code::NotFound; 2]
    );
    add_layer(&s, "top", "base", "echo > h");
    let view = s.view("view", "top").unwrap();
    for mount in [&view, &s.view("single", "base").unwrap(), &s.view("empty", "").unwrap()] {
        assert_fails(shell_in(mount, "echo > new"), "Read-only");
    }
    s.prepare("b", "base").unwrap();
    assert_eq!(code(s.commit("top", "b", Labels::new())), Code::AlreadyExists);
    let refused =
        [code(s.commit("c", "view", Labels::new())), code(s.remove("base")), code(s.remove("top"))];
    assert_eq!(refused, [Code::FailedPrecondition; 3]);
    assert_eq!(code(s.open("Mounts", "base", "", Labels::new())), Code::FailedPrecondition);
    let other = Snapshots { plugin: "other".into(), ..node.snapshotter() };
    assert_eq!((other.list(&[]).unwrap().len(), code(other.remove("b"))), (0, Code::NotFound));

    let all = s.list(&[]).unwrap();
    node.stop_daemon(Signal::KILL);
    node.start_daemon().unwrap();
    assert_eq!(s.list(&[]).unwrap(), all);
    let (base, top) = (s.stat("base").unwrap(), s.stat("top").unwrap());
    assert_eq!(
        (base.kind(), &base.labels, &*top.parent),
        (Kind::Committed, &labels(&[("new", "1")]), "base")
    );
    assert_eq!(s.usage("base").unwrap(), usage);
    for key in ["view", "single", "empty", "b", "top", "base"] {
        s.remove(key).unwrap();
    }
    s.call::<()>("Cleanup", ()).unwrap();
    let folder = node.path("cache/snapshotter/snapshots");
    wait_until("the folders are gone", || std::fs::read_dir(&folder).unwrap().count() == 0);
}

#[test]
fn labels_are_updated_and_filtered() {
    let node = daemon("");
    let s = node.snapshotter();
    s.open("Prepare", "a", "", labels(&[("x", "1"), ("y.z/w", "2")])).unwrap();
    s.open("View", "b", "", labels(&[("x", "a,b")])).unwrap();
    let names = |filters: &[&str]| {
        String::from_iter(s.list(filters).unwrap().into_iter().map(|info| info.name))
    };
    for (filters, expected) in [
        (&[r#"labels."y.z/w"==2,parent=="""#][..], "a"),
        (&[r#"labels.x=="a,b""#], "b"),
        (&["kind==view", "name==a"], "ab"),
        (&["kind==active,name!=a"], ""),
        (&["labels.x~=^[0-9]"], "a"),
        (&["labels.y.z/w"], "a"),
    ] {
        assert_eq!(names(filters), expected, "{filters:?}");
    }
    assert_eq!(code(s.list(&["name=a"])), Code::InvalidArgument);

    let before = s.stat("a").unwrap();
    let update = |paths: &[&str], pairs: &[(&str, &str)]| {
        let info =
            Info { name: "a".into(), parent: "b".into(), labels: labels(pairs), ..Info::default() };
        let mask = FieldMask { paths: paths.iter().map(|&path| path.into()).collect() };
        let answer =
            s.call::<Infos>("Update", UpdateRequest { snapshotter: s.plugin.clone(), info, mask });
        answer.map(|mut answer| answer.infos.remove(0))
    };
    let after = update(&["labels.x", "labels.y.z/w"], &[("x", "3"), ("ignored", "4")]).unwrap();
    assert!(after.labels == labels(&[("x", "3")]) && after.parent.is_empty());
    assert!(after.created == before.created && after.updated > before.updated);
    assert_eq!(update(&[], &[("only", "5")]).unwrap().labels, labels(&[("only", "5")]));
    assert_eq!(code(update(&["parent"], &[])), Code::InvalidArgument);
    assert_eq!(s.stat("a").unwrap().labels, labels(&[("only", "5")]));
}

#[test]
fn layers_hide_move_and_change_what_lies_beneath() {
    let node = daemon("");
    let s = node.snapshotter();
    let create = "mkdir -p d/e gone old keep; for f in d/e/f gone/f old/f a b; do echo 1 > $f; done; \
                  chown 1:2 keep; chmod 700 keep";
    add_layer(&s, "1", "", create);
    add_layer(
        &s,
        "2",
        "1",
        "echo 2 > a; rm -r b gone d; mkdir d; echo 2 > d/new; mv old moved; echo 2 > keep/f",
    );
    add_layer(&s, "3", "2", "chown 3:4 a; mv moved/f f; ln f g");
    let list =
        "echo $(find . -mindepth 1 | sort) $(cat a) $(stat -c %u:%g a keep) $(stat -c %a keep .)";
    assert_eq!(
        look(&s, "3", list),
        "./a ./d ./d/new ./f ./g ./keep ./keep/f ./moved 2 3:4 1:2 700 755\n"
    );
    assert_eq!(look(&s, "1", "echo * $(cat a)"), "a b d gone keep old 1\n");
}

#[test]
fn a_container_runs_on_128_layers() {
    let (node, remote) = (crate::node(), Remote::new(Profile::UNLIMITED));
    let files = (1..128).map(|number| Layer::of([Item::file(format!("file{number}"), "")]));
    let image = push_plain(&remote, "deep:1", &Vec::from_iter(files.chain([busybox().unwrap()])));
    node.pull(&image).unwrap();
    assert_eq!(node.pod().unwrap().run(&image, "set /file*; echo $#").unwrap(), "127");
}
