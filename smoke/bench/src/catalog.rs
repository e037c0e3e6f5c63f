//! What can be measured: the cases, the contenders and the links.

use clap::ValueEnum;
use lazuli_smoke::link::Profile;
use serde::Serialize;

/// How a value is spelled on the command line and in reports.
pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// An image and a command. Profiles are always recorded with the image's own command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Case {
    Python,
    Cuda,
    /// cuda after ldconfig, which NVIDIA's container hook runs
    CudaLdconfig,
    /// cuda with a command that its profile has not seen
    CudaOther,
    Jvm,
    Node,
    Model,
    Noise,
    /// Held out from tuning
    Postgres,
    /// Held out from tuning
    Ffmpeg,
}

impl Case {
    pub fn image(self) -> String {
        match self {
            Self::CudaLdconfig | Self::CudaOther => name(&Self::Cuda),
            _ => name(&self),
        }
    }

    pub fn title(self) -> String {
        let held_out = matches!(self, Self::Postgres | Self::Ffmpeg);
        name(&self) + if held_out { " (held out)" } else { "" }
    }

    pub fn command(self, own: &[String]) -> Vec<String> {
        let words = |words: &[&str]| words.iter().map(|&word| word.to_owned()).collect::<Vec<_>>();
        match self {
            Self::CudaLdconfig => {
                [&words(&["sh", "-c", r#"ldconfig && exec "$@""#, "sh"]), own].concat()
            }
            Self::CudaOther => {
                let imports = "import networkx, numpy.fft, sqlite3, sympy; print('ready')";
                words(&["python3", "-c", imports])
            }
            _ => own.to_vec(),
        }
    }

    /// Leaves out the slow runs that would repeat another case's answer.
    pub fn usual_contenders(self) -> Vec<Contender> {
        use Contender::*;
        match self {
            Self::CudaLdconfig => vec![Hot, Lazuli, LazuliPack, Nydus2Tuned, Nydus3, Nydus3Trace],
            Self::CudaOther => vec![Hot, Lazuli, LazuliPack],
            Self::Noise => vec![Hot, Containerd, Lazuli, Nydus2Tuned, Nydus3],
            _ => Contender::value_variants().iter().copied().filter(|&c| c != LazuliNone).collect(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    /// The same container on unpacked, page-cached files
    Hot,
    /// A full pull
    Containerd,
    /// With no profile
    Lazuli,
    /// With a start-up pack
    LazuliPack,
    /// With no profile and --prefetch none
    LazuliNone,
    /// The ordinary image, through a companion with no pack
    Companion,
    /// The ordinary image, through a companion with a start-up pack
    CompanionPack,
    /// Nydus 2.4 with prefetch as its set-up guide has it, on 4 threads
    Nydus2,
    /// Nydus 2.4 with prefetch on 8 threads that merge up to 1 MiB
    Nydus2Tuned,
    /// Nydus 2.4 with no prefetch
    Nydus2None,
    /// Nydus 3
    Nydus3,
    /// Nydus 3 with an image optimized from a trace
    Nydus3Trace,
}

/// The form of an image that a contender starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Format {
    Tree,
    Oci,
    Lazuli,
    Companion,
    Nydus2,
    Nydus3,
}

impl Contender {
    pub fn format(self) -> Format {
        match self {
            Self::Hot => Format::Tree,
            Self::Containerd => Format::Oci,
            Self::Lazuli | Self::LazuliPack | Self::LazuliNone => Format::Lazuli,
            Self::Companion | Self::CompanionPack => Format::Companion,
            Self::Nydus2 | Self::Nydus2Tuned | Self::Nydus2None => Format::Nydus2,
            Self::Nydus3 | Self::Nydus3Trace => Format::Nydus3,
        }
    }

    pub fn has_profile(self) -> bool {
        matches!(self, Self::LazuliPack | Self::CompanionPack | Self::Nydus3Trace)
    }

    pub fn is_nydus(self) -> bool {
        matches!(self.format(), Format::Nydus2 | Format::Nydus3)
    }

    pub fn is_peer(self) -> bool {
        self.is_nydus() || self == Self::Containerd
    }

    /// Whether its programs are on PATH. Says so if they are not.
    pub fn is_available(self) -> bool {
        let programs: &[&str] = match self.format() {
            Format::Tree | Format::Lazuli | Format::Companion => &[],
            Format::Oci => &["containerd", "ctr"],
            Format::Nydus2 => &["nydusd", "nydus-image", "nydusify"],
            Format::Nydus3 => &["nydus", "nydusify3"],
        };
        let path = std::env::var_os("PATH").unwrap_or_default();
        let absent = programs
            .iter()
            .find(|program| !std::env::split_paths(&path).any(|dir| dir.join(program).is_file()));
        absent.inspect(|p| eprintln!("{} is left out: {p} is not on PATH", name(&self))).is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Network {
    Near,
    Reference,
    Far,
}

impl Network {
    pub fn profile(self) -> Profile {
        match self {
            Self::Near => Profile::NEAR,
            Self::Reference => Profile::REFERENCE,
            Self::Far => Profile::FAR,
        }
    }
}
