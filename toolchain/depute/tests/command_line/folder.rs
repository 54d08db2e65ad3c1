use std::fs;
use std::process::Command;

use depute_tests::case;

pub const BINARY: &str = env!("CARGO_BIN_EXE_depute");

/// A folder in which the command is run.
pub struct Folder(pub tempfile::TempDir);

impl Folder {
    /// With one case's files in it.
    pub fn with(name: &str) -> Folder {
        let folder = Folder(tempfile::tempdir().unwrap());
        case(name).files.iter().for_each(|(file, contents)| folder.put(file, contents.bytes().unwrap()));
        folder
    }

    pub fn put(&self, name: &str, contents: &[u8]) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    /// The exit status, or -1 for a signal, and stdout if that is zero or else stderr.
    pub fn outcome(&self, command: &mut Command) -> (i32, String) {
        let done = command.current_dir(&self.0).output().unwrap();
        (
            done.status.code().unwrap_or(-1),
            String::from_utf8(if done.status.success() { done.stdout } else { done.stderr }).unwrap(),
        )
    }

    pub fn depute(&self, words: &str) -> (i32, String) {
        self.outcome(Command::new(BINARY).args(words.split(' ')))
    }

    pub fn ok(&self, words: &str) -> String {
        let (status, text) = self.depute(words);
        assert_eq!(status, 0, "{words}: {text}");
        text
    }
}
