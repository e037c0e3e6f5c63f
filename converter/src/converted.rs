//! Lists the RAFS images under a name, for every platform, with their documents as JSON to edit.

use std::sync::Arc;

use lazuli_image::{
    Content, Image, ImageSource, MAX_CONFIG_SIZE, Pack, RafsManifest, TemporaryStorage,
};
use lazuli_rafs::oci::BOOTSTRAP_ANNOTATION;
use lazuli_registry::oci::Platform;
use lazuli_registry::{Document, Repository, platform_matches};
use serde_json::Value;

use crate::index::leaves;
use crate::source::{self, Object, SourceImage};
use crate::{Error, Progress};

#[derive(Debug)]
pub struct Converted {
    pub rafs: RafsManifest,
    pub manifest: Object,
    pub config: Object,
    pub platform: Platform,
    /// The layers as the manifest has them, without the last. An ordinary image has none.
    pub blobs: Vec<Value>,
}

impl Converted {
    /// The RAFS images at or beneath `root` that are for one of `platforms`, or all if that is empty.
    pub async fn find(
        repository: &Repository,
        root: &Document,
        platforms: &[Platform],
    ) -> Result<Vec<Self>, Error> {
        let mut images = Vec::new();
        for document in leaves(repository, root).await? {
            images.extend(Self::read(repository, document).await?);
        }
        // An index may name a variant that the config leaves out.
        let index = source::parse_object("index", &root.bytes)?;
        for entry in index.get("manifests").and_then(Value::as_array).into_iter().flatten() {
            let image =
                images.iter_mut().find(|image| entry["digest"] == *image.rafs.digest().as_ref());
            if let (Some(image), Ok(platform)) =
                (image, serde_json::from_value(entry["platform"].clone()))
            {
                image.platform = platform;
            }
        }
        if images.is_empty() {
            return Err(Error::NotConverted(repository.reference().to_string()));
        }
        let offered: Vec<_> = images.iter().map(|image| image.platform.clone()).collect();
        source::require_platforms(platforms, &offered)?;
        images
            .retain(|image| platforms.is_empty() || platforms.iter().any(|one| image.is_for(one)));
        Ok(images)
    }

    async fn read(repository: &Repository, document: Document) -> Result<Option<Self>, Error> {
        let manifest = source::parse_object("manifest", &document.bytes)?;
        let layers: Option<Vec<Value>> = source::field("list of layers", manifest.get("layers"))?;
        let mut blobs = layers.unwrap_or_default();
        // Whatever else an index holds need not be a valid image manifest.
        if blobs.pop_if(|last| last["annotations"][BOOTSTRAP_ANNOTATION].is_string()).is_none() {
            return Ok(None);
        }
        let Some(rafs) = RafsManifest::parse(&Document::from_content(document.bytes)?)? else {
            return Ok(None);
        };
        let config = repository.read_blob(rafs.config(), MAX_CONFIG_SIZE).await?;
        let config = source::parse_object("config", &config)?;
        Ok(Some(Self { platform: source::platform(&config)?, rafs, manifest, config, blobs }))
    }

    /// An ordinary image as its companion makes it. `rafs` joins the two.
    pub fn with_companion(original: &SourceImage, rafs: RafsManifest) -> Self {
        Self {
            rafs,
            manifest: original.manifest.clone(),
            config: original.config.clone(),
            platform: original.platform.clone(),
            blobs: Vec::new(),
        }
    }

    /// Whether a machine of this platform can run it.
    pub fn is_for(&self, platform: &Platform) -> bool {
        platform_matches(platform, &self.platform)
    }

    /// The manifest's layer with this SHA-256.
    pub fn layer(&self, id: &str) -> Option<&Value> {
        let digest = format!("sha256:{id}");
        self.blobs.iter().find(|layer| layer["digest"] == *digest)
    }

    /// Opens it as a node would.
    pub async fn open(&self, source: &ImageSource) -> Result<Image, Error> {
        let options = lazuli_image::Options::default();
        let storage = Arc::new(TemporaryStorage);
        Ok(lazuli_image::open(self.rafs.clone(), source, storage, &options, |_| ()).await?)
    }

    /// Opens it, and downloads all of its file data. The second part is [`Image::pack`].
    pub async fn download(
        &self,
        source: &ImageSource,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<(Content, Option<lazuli_image::Result<Pack>>), Error> {
        let image = self.open(source).await?;
        let layers = image.data_layers()?;
        layers.iter().for_each(|layer| progress(Progress::Expected(layer.size())));
        let on_bytes = |bytes| progress(Progress::Downloaded(bytes));
        Ok((Content::download(source, image.tree, &layers, &on_bytes).await?, image.pack))
    }
}
