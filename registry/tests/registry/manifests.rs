//! Manifests and ranges from registries that get them wrong.

use lazuli_registry::oci::MediaType;
use lazuli_registry::{DOCKER_INDEX, Document, MAX_MANIFEST_SIZE, Manifest, Options};
use serde_json::json;

use crate::mock::{BLOB, DIGEST, Mock, reply};
use crate::support::{assert_says, create, open, read};

fn index() -> Document {
    let platform = json!({"os": "linux", "architecture": "amd64", "os.features": ["lazy"]});
    let annotations = json!({"a": "1", "b": "2", "c": "3", "d": "4", "e": "5"});
    let entry = json!({"mediaType": "x/y", "digest": *DIGEST, "size": 1, "platform": platform});
    let index = json!({
        "schemaVersion": 2, "mediaType": DOCKER_INDEX, "manifests": [entry], "annotations": annotations,
    });
    Document::from_json(DOCKER_INDEX.into(), &index).unwrap()
}

#[test]
fn an_index_survives_parsing_and_writing() {
    let Manifest::Index(parsed) = index().parse().unwrap() else { panic!("not an index") };
    let platform = parsed.manifests()[0].platform().clone().unwrap();
    assert_eq!(*platform.os_features(), Some(vec!["lazy".into()]));
    assert_eq!(Document::from_json(DOCKER_INDEX.into(), &parsed).unwrap(), index());
    assert!(String::from_utf8_lossy(&index().bytes).contains("os.features"));
}

#[test]
fn other_documents_are_refused() {
    for (kind, text, words) in [
        (MediaType::ImageManifest, r#"{"schemaVersion":3}"#.into(), "only schema version 2"),
        (MediaType::ImageManifest, r#"{"schemaVersion":2}"#.into(), "missing field"),
        (MediaType::ImageConfig, r#"{"schemaVersion":2}"#.into(), "neither an image nor an index"),
        (MediaType::ImageIndex, "[".repeat(10_000), "recursion limit"),
    ] {
        assert_says(&Document::new(kind, text).parse().unwrap_err(), words);
    }
}

#[tokio::test]
async fn resolving_takes_one_request_and_checks_the_digest() {
    let options = Options::default();
    let honest =
        Mock::start(|_| reply(200, &[("content-type", "text/plain")], index().bytes)).await;
    assert_eq!(honest.open(&options).resolve().await.unwrap(), index());
    assert_eq!(honest.take().len(), 1);

    let pinned = open(&options, format!("{}/app@{}", honest.address, *DIGEST));
    assert_says(&pinned.resolve().await.unwrap_err(), "is damaged");
    let listed = Document::new(MediaType::ImageManifest, "{}").descriptor;
    assert_says(&pinned.manifest(&listed).await.unwrap_err(), "is damaged");

    let claim = |_: &_| reply(200, &[("docker-content-digest", DIGEST.as_ref())], index().bytes);
    assert_says(
        &Mock::start(claim).await.open(&options).resolve().await.unwrap_err(),
        "is damaged",
    );
    let huge = Mock::start(|_| reply(200, &[], vec![b' '; MAX_MANIFEST_SIZE as usize + 1])).await;
    assert_says(&huge.open(&options).resolve().await.unwrap_err(), "larger than the limit");
}

#[tokio::test]
async fn a_refused_manifest_carries_the_reason() {
    let refusal =
        json!({"errors": [{"message": "manifest invalid", "detail": "os.features\nis unknown"}]});
    let registry = Mock::start(move |_| reply(400, &[], refusal.to_string())).await;
    let repo = create(&Options::default(), format!("{}/app:v1", registry.address));
    let error = repo.put_tag(&index()).await.unwrap_err();
    assert_says(&error, "(400 Bad Request): manifest invalid: os.features is unknown");
    assert_eq!(registry.take().len(), 1);
}

#[tokio::test]
async fn a_range_other_than_the_one_asked_for_is_an_error() {
    for (content_range, length, words) in [
        ("bytes 0-9/100", 10, "not 10-19"),
        ("bytes 10-29/100", 20, "not 10-19"),
        ("", 10, "not 10-19"),
        ("bytes 10-19/100", 11, "sent too much"),
        ("bytes 10-14/15", 5, "has only 15 bytes"),
    ] {
        let answer =
            move |_: &_| reply(206, &[("content-range", content_range)], BLOB.slice(..length));
        let repo = Mock::start(answer).await.open(&Options::default());
        assert_says(&read(&repo, &DIGEST, 10..20).await.unwrap_err(), words);
    }
}
