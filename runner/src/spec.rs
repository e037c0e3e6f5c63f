//! The OCI runtime specification: the image's configuration, the user's settings, Docker's defaults.

use std::collections::{BTreeMap, HashSet};
use std::env::VarError;
use std::path::{Path, PathBuf};

use oci_spec::image::Config;
use oci_spec::runtime::{
    self, Capability, Hooks, Linux, LinuxCapabilities, LinuxDeviceCgroup, LinuxDeviceType,
    LinuxIdMappingBuilder, LinuxNamespaceType, LinuxResources, Mount, Process, Root, Spec, User,
};

use super::devices::{self, Edits};
use super::{Error, Result, Settings, bundle, user};
use lazuli_protocol::idmap::{IdMap, Range, Ranges};

const CAPABILITIES: [Capability; 14] = [
    Capability::AuditWrite,
    Capability::Chown,
    Capability::DacOverride,
    Capability::Fowner,
    Capability::Fsetid,
    Capability::Kill,
    Capability::Mknod,
    Capability::NetBindService,
    Capability::NetRaw,
    Capability::Setfcap,
    Capability::Setgid,
    Capability::Setpcap,
    Capability::Setuid,
    Capability::SysChroot,
];
/// What Docker masks beyond oci-spec's list.
const ALSO_MASKED: [&str; 2] = ["/proc/interrupts", "/sys/devices/virtual/powercap"];

/// Makes runc's config.json for a container on `image_root`.
pub fn build(image_root: &Path, image: &Config, settings: &Settings) -> Result<Spec> {
    let edits = devices::edits(&settings.devices, &settings.cdi_dirs)?;
    let process = process(image_root, image, settings, &edits)?;
    let idmap = settings.ids.idmap();
    let mut root = Root::default();
    root.set_path(bundle::rootfs(idmap.as_ref()).into()).set_readonly(Some(false));
    let mut spec = Spec::default();
    spec.set_root(Some(root))
        .set_hostname(None)
        .set_mounts(Some(mounts(settings, &edits)?))
        .set_hooks(Some(hooks(&edits)?))
        .set_linux(Some(linux(process.user(), &edits)?))
        .set_process(Some(process));
    if let Some(idmap) = &idmap {
        add_user_namespace(&mut spec, idmap);
    }
    Ok(spec)
}

fn add_user_namespace(spec: &mut Spec, idmap: &IdMap) {
    let mappings = |ranges: &Ranges| {
        let mapping = |range: &Range| {
            let builder = LinuxIdMappingBuilder::default().container_id(range.container);
            builder.host_id(range.host).size(range.count).build().ok()
        };
        ranges.0.iter().map(mapping).collect()
    };
    let mut namespace = runtime::LinuxNamespace::default();
    namespace.set_typ(LinuxNamespaceType::User);
    let linux = spec.linux_mut().get_or_insert_default();
    linux.set_uid_mappings(mappings(&idmap.uids)).set_gid_mappings(mappings(&idmap.gids));
    linux.namespaces_mut().get_or_insert_default().push(namespace);
    // Only the owner of the network namespace may mount a sysfs, and the host's brings its cgroups.
    let mounts = spec.mounts_mut().get_or_insert_default();
    mounts.retain(|mount| mount.typ().as_deref() != Some("cgroup"));
    for mount in mounts.iter_mut().filter(|mount| mount.typ().as_deref() == Some("sysfs")) {
        *mount = bind("/sys".into(), mount.destination().clone(), true);
    }
}

/// Decides the command, its user, its environment and its capabilities.
pub fn process(
    root: &Path,
    image: &Config,
    settings: &Settings,
    edits: &[Edits],
) -> Result<Process> {
    let user_name = settings.user.as_deref().or(image.user().as_deref()).unwrap_or_default();
    let mut identity = user::resolve(root, user_name)?;
    identity.groups.extend(edits.iter().flat_map(|e| &e.additional_gids).filter(|&&gid| gid != 0));
    let mut user = User::default();
    user.set_uid(identity.uid).set_gid(identity.gid).set_additional_gids(Some(identity.groups));

    // Other users gain capabilities only from setuid programs and file capabilities.
    let all = HashSet::from(CAPABILITIES);
    let held = Some(if identity.uid == 0 { all.clone() } else { HashSet::new() });
    let mut capabilities = LinuxCapabilities::default();
    capabilities.set_bounding(Some(all)).set_effective(held.clone()).set_permitted(held);
    capabilities.set_inheritable(None).set_ambient(None);

    let workdir = settings.workdir.as_deref().or(image.working_dir().as_deref());
    let mut process = Process::default();
    process
        .set_args(Some(arguments(image, settings)?))
        .set_env(Some(environment(image, settings, edits, identity.home)?))
        .set_cwd(Path::new("/").join(workdir.unwrap_or_default()))
        .set_user(user)
        .set_capabilities(Some(capabilities))
        .set_no_new_privileges(Some(false))
        .set_rlimits(None)
        .set_terminal(Some(settings.tty));
    Ok(process)
}

fn arguments(image: &Config, settings: &Settings) -> Result<Vec<String>> {
    let (mut arguments, default_command) = match &settings.entrypoint {
        Some(program) => (vec![program.clone()], None),
        None => (image.entrypoint().clone().unwrap_or_default(), image.cmd().as_ref()),
    };
    if arguments == [""] {
        arguments.clear();
    }
    let command = Some(&settings.command).filter(|command| !command.is_empty());
    arguments.extend(command.or(default_command).into_iter().flatten().cloned());
    if arguments.is_empty() { Err(Error::NoCommand) } else { Ok(arguments) }
}

fn environment(
    image: &Config,
    settings: &Settings,
    edits: &[Edits],
    home: Option<String>,
) -> Result<Vec<String>> {
    let mut variables = BTreeMap::from([("PATH", lazuli_rafs::oci::DEFAULT_PATH.to_owned())]);
    variables.extend(home.map(|home| ("HOME", home)));
    variables.extend(settings.tty.then(|| ("TERM", "xterm".to_owned())));
    // Only the user may ask for the host's variables: an image's bare name is dropped.
    let given = image.env().iter().flatten().chain(edits.iter().flat_map(|edits| &edits.env));
    variables.extend(given.filter_map(|text| text.split_once('=')).map(|(k, v)| (k, v.into())));
    for text in &settings.env {
        match text
            .split_once('=')
            .map_or_else(|| (&**text, std::env::var(text)), |(k, v)| (k, Ok(v.into())))
        {
            (name, Ok(value)) => variables.insert(name, value),
            (name, Err(VarError::NotPresent)) => variables.remove(name),
            (name, Err(VarError::NotUnicode(_))) => return Err(Error::Environment(name.into())),
        };
    }
    Ok(variables.iter().map(|(name, value)| format!("{name}={value}")).collect())
}

fn mounts(settings: &Settings, edits: &[Edits]) -> Result<Vec<Mount>> {
    let mut mounts = runtime::get_default_mounts();
    mounts.extend(
        bundle::HOST_FILES.map(|name| bind(name.into(), Path::new("/etc").join(name), false)),
    );
    for cdi in edits.iter().flat_map(|edits| &edits.mounts) {
        let mut mount = bind(cdi.host_path.clone(), cdi.container_path.clone(), false);
        if cdi.r#type.is_some() || cdi.options.is_some() {
            mount.set_typ(cdi.r#type.clone()).set_options(cdi.options.clone());
        }
        mounts.push(mount);
    }
    for volume in &settings.volumes {
        let source = volume.source.canonicalize();
        let source = source.map_err(|e| Error::Volume(volume.source.clone(), e))?;
        mounts.push(bind(source, volume.destination.clone(), volume.read_only));
    }
    // The last mount of a path wins, and a folder comes before what is mounted inside it.
    let by_path: BTreeMap<_, _> =
        mounts.into_iter().map(|m| (m.destination().clone(), m)).collect();
    Ok(by_path.into_values().collect())
}

fn bind(source: PathBuf, destination: PathBuf, read_only: bool) -> Mount {
    // `rro` reaches the mounts below the source too.
    let options: &[&str] = if read_only { &["rbind", "ro", "rro"] } else { &["rbind"] };
    let mut mount = Mount::default();
    mount.set_source(Some(source)).set_destination(destination).set_typ(Some("bind".into()));
    mount.set_options(Some(options.iter().map(|&option| option.into()).collect()));
    mount
}

fn hooks(edits: &[Edits]) -> Result<Hooks> {
    let mut hooks = Hooks::default();
    for named in edits.iter().flat_map(|edits| &edits.hooks) {
        let list = match named.hook_name.as_str() {
            // createRuntime replaces the deprecated prestart, and runs at the same point.
            "prestart" | "createRuntime" => hooks.create_runtime_mut(),
            "createContainer" => hooks.create_container_mut(),
            "startContainer" => hooks.start_container_mut(),
            "poststart" => hooks.poststart_mut(),
            "poststop" => hooks.poststop_mut(),
            name => return Err(devices::Error::Hook(name.into()).into()),
        };
        list.get_or_insert_default().push(named.hook.clone());
    }
    Ok(hooks)
}

fn linux(user: &User, edits: &[Edits]) -> Result<Linux> {
    let mut deny_all = LinuxDeviceCgroup::default();
    deny_all.set_allow(false).set_access(Some("rwm".into()));
    let mut devices = BTreeMap::new();
    let mut rules = vec![deny_all];
    for node in edits.iter().flat_map(|edits| &edits.device_nodes) {
        let device = node.to_device(user.uid(), user.gid())?;
        let access = node.permissions.as_deref().filter(|text| !text.is_empty()).unwrap_or("rwm");
        if device.typ() != LinuxDeviceType::P && access != "none" {
            let mut rule = LinuxDeviceCgroup::from(&device);
            rule.set_access(Some(access.into()));
            rules.push(rule);
        }
        devices.insert(device.path().clone(), device);
    }
    let mut resources = LinuxResources::default();
    resources.set_devices(Some(rules));

    let mut namespaces = runtime::get_default_namespaces();
    namespaces.retain(|namespace| namespace.typ() != LinuxNamespaceType::Network);
    let mut masked = runtime::get_default_maskedpaths();
    masked.extend(ALSO_MASKED.map(String::from));
    let mut linux = Linux::default();
    linux
        .set_namespaces(Some(namespaces))
        .set_masked_paths(Some(masked))
        .set_devices(Some(devices.into_values().collect()))
        .set_resources(Some(resources));
    Ok(linux)
}
