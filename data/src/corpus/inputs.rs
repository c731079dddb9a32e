//! From the paths that a user gives to the files that hold data.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::encoder::Documents;
use super::listing::{IDS, Listing, listed};
use super::shard::Shard;
use super::splits::Split;
use super::{ReadOptions, Vocabulary, header, megatron, prepared};
use crate::edition::Edition;
use crate::error::{Error, Result, refuse};
use crate::progress::Progress;
use crate::records::extension;
use crate::setting::{DATA, DATA_WEIGHTS};
use crate::tokenizer::Tokenizer;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Input {
    pub path: PathBuf,
    pub kind: Kind,
    /// 0 for a pipe or a folder.
    pub bytes: u64,
    /// The index of its source among the paths, or 0 if those are joined.
    pub source: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Kind {
    /// Text or records in any of their containers.
    Documents,
    Ids,
    /// Ids with an index beside them.
    Megatron,
    /// A folder that `fp8 tokenize` has written.
    Prepared,
}

/// The files that some paths stand for. One process can hand them to others that share its folders.
#[derive(Serialize, Deserialize)]
pub struct Inputs {
    pub(super) paths: Vec<PathBuf>,
    /// In order. A folder stands for those below it, in the order of their names.
    pub(super) files: Vec<Input>,
    /// The number of those that were left out for their split.
    pub(super) other_splits: u64,
}

#[derive(Clone, Copy)]
struct Search {
    edition: Edition,
    /// Otherwise files on the hub are only listed.
    downloads: bool,
}

impl Inputs {
    /// Finds them by the rules that `tokenizer` reads with, and downloads those that are on the hub.
    pub fn find(
        paths: &[PathBuf],
        options: &ReadOptions,
        tokenizer: &Tokenizer,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        Self::search(paths, options, Search { edition: tokenizer.edition(), downloads: true }, progress)
    }

    /// Refuses the paths that a new run would not [`find`](Self::find) data in. It downloads and reads none of that.
    pub fn check(paths: &[PathBuf], options: &ReadOptions, progress: &mut dyn Progress) -> Result<()> {
        Self::search(paths, options, Search { edition: Edition::default(), downloads: false }, progress).map(drop)
    }

    fn search(paths: &[PathBuf], options: &ReadOptions, search: Search, progress: &mut dyn Progress) -> Result<Self> {
        let (edition, weights) = (search.edition, &options.weights);
        if !weights.is_empty() && weights.len() != paths.len() {
            refuse!(
                "{DATA_WEIGHTS} has {} weights for the {} paths of {DATA}; give one for each",
                weights.len(),
                paths.len()
            );
        }
        if let Some(weight) = weights.iter().find(|weight| !(**weight > 0.0 && weight.is_finite())) {
            refuse!("{DATA_WEIGHTS} must be numbers above 0, not {weight}; to leave a source out, take it from {DATA}");
        }
        let mut inputs = Self { paths: paths.into(), files: Vec::new(), other_splits: 0 };
        if weights.is_empty() {
            let are_apart = options.keeps_paths_apart && !edition.is_first();
            inputs.add(paths, |index| if are_apart { index } else { 0 }, options.for_validation, search, progress)?;
        }
        // What has a weight is meant, whatever is named beside it.
        for source in 0..weights.len() {
            inputs.add(&paths[source..=source], |_| source, options.for_validation, search, progress)?;
        }
        Ok(inputs)
    }

    fn add(
        &mut self,
        paths: &[PathBuf],
        source_of: impl Fn(usize) -> usize,
        for_validation: bool,
        Search { edition, downloads }: Search,
        progress: &mut dyn Progress,
    ) -> Result<()> {
        let listings = list(paths, for_validation, edition, progress)?;
        let (mut has_wanted, mut others) = (false, Vec::new());
        for (index, (Listing { files, remote }, held_out)) in listings.into_iter().enumerate() {
            let is_wanted = |split: Option<Split>| match split {
                _ if edition.is_first() => true,
                _ if for_validation && held_out.is_some() => split == held_out,
                _ => split.is_none_or(|split| split == Split::Train),
            };
            // What has no splits is meant as it is, and so is a split that was chosen by its name.
            let is_chosen = files.iter().all(|file| matches!(file.split, None | Some(Split::Other)));
            for file in files {
                if !(is_wanted(file.split) || is_chosen && file.split.is_none()) {
                    others.push(file.path);
                    continue;
                }
                has_wanted = true;
                if let Some(dataset) = &remote {
                    if !downloads {
                        continue;
                    }
                    dataset.fetch(&file.path, progress)?;
                    dataset.fetch(&megatron::index_of(&file.path), progress)?;
                }
                let (kind, bytes) = inspect(&file.path).map_err(|cause| Error::reading(&file.path, cause))?;
                self.files.push(Input { path: file.path, kind, bytes, source: source_of(index) });
            }
            remote.iter().filter(|_| downloads).for_each(|dataset| dataset.settle());
        }
        if !has_wanted && !others.is_empty() {
            let problem = match for_validation {
                true => "has no split to validate on; name a file or a split of it",
                false => "has only a test or validation split; name a file of it to train on that",
            };
            return Err(Error::in_file(&super::name(paths), problem));
        }
        if !others.is_empty() {
            let wanted = if for_validation { "the split to validate on" } else { "the split to train on" };
            progress.note(&format!("left out {}, as not of {wanted}", listed(&others, Path::new(""))));
        }
        self.other_splits += others.len() as u64;
        Ok(())
    }

    /// Whether any of them has yet to be tokenized.
    pub fn has_documents(&self) -> bool {
        self.files.iter().any(|input| input.kind == Kind::Documents)
    }

    /// Tokenizes those into prepared corpora within the empty `folder`, which take their places.
    pub fn prepare_in(
        self,
        folder: &Path,
        options: &ReadOptions,
        vocabulary: Vocabulary,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        let prepare = |(number, group): (usize, &[Input])| {
            if group[0].kind != Kind::Documents {
                return Ok(group[0].clone());
            }
            let (path, documents) = (folder.join(number.to_string()), Documents::Files(group.into(), options.clone()));
            prepared::write(documents, (vocabulary.tokenizer, Some(vocabulary.size)), &path, folder, progress)?;
            Ok(Input { path, kind: Kind::Prepared, bytes: 0, source: group[0].source })
        };
        let files = self.groups().enumerate().map(prepare).collect::<Result<_>>()?;
        Ok(Self { files, ..self })
    }

    /// Their shards in order, each with its source.
    pub(super) fn open(
        &self,
        options: &ReadOptions,
        vocabulary: Vocabulary,
        progress: &mut dyn Progress,
    ) -> Result<Vec<(usize, Shard)>> {
        let mut all = Vec::new();
        for group in self.groups() {
            let Input { path, kind, source, .. } = &group[0];
            let shards = match kind {
                Kind::Documents => {
                    let documents = Documents::Files(group.into(), options.clone());
                    Shard::of_documents(&super::name(&self.paths), documents, vocabulary, progress)?
                }
                Kind::Ids => vec![Shard::of_ids(path, vocabulary, progress)?],
                Kind::Megatron => vec![megatron::open(path, vocabulary, progress)?],
                Kind::Prepared => prepared::open(path, vocabulary)?,
            };
            all.extend(shards.into_iter().map(|shard| (*source, shard)));
        }
        Ok(all)
    }

    /// Neighbouring documents of one source are tokenized together. Any other file is alone.
    fn groups(&self) -> impl Iterator<Item = &[Input]> {
        self.files.chunk_by(|a, b| a.kind == Kind::Documents && b.kind == Kind::Documents && a.source == b.source)
    }
}

/// The files of each path, with the split that validation takes of them.
fn list(
    paths: &[PathBuf],
    for_validation: bool,
    edition: Edition,
    progress: &mut dyn Progress,
) -> Result<Vec<(Listing, Option<Split>)>> {
    fn held_out<'a>(listings: impl Iterator<Item = &'a Listing> + Clone) -> Option<Split> {
        let has = |split| listings.clone().flat_map(|listing| &listing.files).any(|file| file.split == Some(split));
        [Split::Validation, Split::Test].into_iter().find(|&split| has(split))
    }
    // A shell's `*` names all the files of a dataset. Without a train split beside it, a file is meant whatever its name.
    let shared = shared_folder(paths);
    let named_split = |path: &Path| Split::of(path.strip_prefix(shared).unwrap_or(path)).filter(|_| path.exists());
    let names_splits = paths.iter().any(|path| named_split(path) == Some(Split::Train));
    let mut listings = Vec::new();
    for path in paths {
        let mut listing = Listing::of(path, for_validation, edition, progress)?;
        if megatron::ids_of(path).is_some_and(|ids| paths.contains(&ids)) {
            listing.files.clear();
        }
        let own = held_out([&listing].into_iter());
        if names_splits {
            listing.files.iter_mut().for_each(|file| file.split = file.split.or(named_split(path)));
        }
        listings.push((listing, own));
    }
    let of_all = held_out(listings.iter().map(|(listing, _)| listing));
    Ok(listings.into_iter().map(|(listing, own)| (listing, own.or(of_all))).collect())
}

/// The innermost folder that all of `paths` lie below, as they are spelled. Its name tells none of them from another.
fn shared_folder(paths: &[PathBuf]) -> &Path {
    let mut folders = paths.iter().take(1).flat_map(|first| first.ancestors().skip(1));
    folders.find(|folder| paths.iter().all(|path| path.starts_with(folder) && path != folder)).unwrap_or(Path::new(""))
}

fn inspect(path: &Path) -> io::Result<(Kind, u64)> {
    let metadata = fs::metadata(path)?;
    // A pipe can be read only once, so it is not looked into here.
    if !metadata.is_file() {
        return Ok((if metadata.is_dir() { Kind::Prepared } else { Kind::Documents }, 0));
    }
    let mut start = Vec::new();
    File::open(path)?.take(8).read_to_end(&mut start)?;
    let kind = match extension(path) {
        _ if header::is_at(&start) => Kind::Ids,
        name if name == "bin" && megatron::index_of(path).exists() => Kind::Megatron,
        name if IDS.contains(&&name[..]) => Kind::Ids,
        _ => Kind::Documents,
    };
    Ok((kind, metadata.len()))
}
