//! The engine's one rule for trying again.
//!
//! The registry client already resumes a request until its own deadline, and asks the mirrors.
//! What it then reports is an outage, a wrong answer, or final.

use std::time::Duration;

use lazuli_registry::Error as RegistryError;

use crate::Error;

/// The pauses before the second and later tries after a wrong answer. They also bound the
/// requests of a program that repeats a failing read.
const PAUSES: [Duration; 4] = [
    Duration::ZERO,
    Duration::from_millis(100),
    Duration::from_millis(300),
    Duration::from_millis(600),
];
/// After a sign of an outage an image sends nothing for this long, unless the registry says longer.
const OUTAGE_PAUSE: Duration = Duration::from_secs(2);

/// How long a reader waits through an outage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// As on a hard NFS mount. An error would kill a program that has mapped the file.
    Endless,
    /// Until nothing of its image has arrived for this long.
    Deadline(Duration),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// The registry cannot be reached, or asks for less traffic. It may be asked after this pause.
    Outage(Duration),
    /// The credential is refused or cannot be had, but may be renewed.
    Refusal,
    /// The bytes were wrong. Another request may go to another mirror.
    WrongAnswer,
    /// The registry and its mirrors lack the blob, or will not serve it.
    Missing,
    Final,
}

impl Failure {
    pub fn of(error: &Error) -> Self {
        match error {
            Error::Corrupt { .. } | Error::Open(lazuli_image::Error::Context { .. }) => {
                Self::WrongAnswer
            }
            Error::Registry(error) => Self::of_request(error),
            // It may have been a mirror that damaged the companion.
            Error::Open(lazuli_image::Error::Companion {
                problem: lazuli_image::CompanionProblem::Damaged(cause),
                ..
            }) => match &**cause {
                lazuli_image::Error::Context { .. } => Self::WrongAnswer,
                lazuli_image::Error::Registry(error) => Self::of_request(error),
                _ => Self::Final,
            },
            _ => Self::Final,
        }
    }

    pub fn of_request(error: &RegistryError) -> Self {
        match error {
            RegistryError::Unavailable { wait: Some(wait), .. } => {
                Self::Outage(OUTAGE_PAUSE.max(*wait))
            }
            RegistryError::Tls { .. } | RegistryError::Certificates { .. } => {
                Self::Outage(OUTAGE_PAUSE)
            }
            error if error.is_unreachable() => Self::Outage(OUTAGE_PAUSE),
            RegistryError::Denied { .. } | RegistryError::Credentials { .. } => Self::Refusal,
            RegistryError::NotFound { .. } | RegistryError::Refused { .. } => Self::Missing,
            RegistryError::DigestMismatch { .. }
            | RegistryError::OutOfRange { .. }
            | RegistryError::Protocol { .. }
            | RegistryError::SizeMismatch { .. } => Self::WrongAnswer,
            _ => Self::Final,
        }
    }
}

/// What to do about a failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NextStep {
    /// This reader tries again after a pause.
    Pause(Duration),
    /// All of the image's requests pause, and the reader then tries again.
    HoldBack(Duration),
    GiveUp,
}

/// The tries of one reader.
#[derive(Debug)]
pub struct Retries {
    patience: Patience,
    wrong_answers: usize,
}

impl Retries {
    pub fn new(patience: Patience) -> Self {
        Self { patience, wrong_answers: 0 }
    }

    pub fn judge(&mut self, error: &Error) -> NextStep {
        match (Failure::of(error), self.patience) {
            (Failure::Outage(pause), Patience::Endless) => NextStep::HoldBack(pause),
            (Failure::Refusal, Patience::Endless) => NextStep::HoldBack(OUTAGE_PAUSE),
            (Failure::WrongAnswer | Failure::Missing | Failure::Refusal, _) => {
                self.wrong_answers += 1;
                PAUSES
                    .get(self.wrong_answers - 1)
                    .map_or(NextStep::GiveUp, |&pause| NextStep::Pause(pause))
            }
            (Failure::Outage(_) | Failure::Final, _) => NextStep::GiveUp,
        }
    }
}
