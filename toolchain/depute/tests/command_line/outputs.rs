//! Outputs that go where something is already.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use crate::folder::{BINARY, Folder};

/// Each writes the file whose name follows it.
const WRITERS: [&str; 8] = [
    "lower model.pt2 -o",
    "decompose model.pt2 -o",
    "split model.pt2 --stages 2 -o",
    "run model.pt2 -i input-0.safetensors -o",
    "explain model.pt2 --html",
    "explain model.pt2 --save-plan",
    "explain model.pt2 --save-regions",
    "shard model.pt2 --mesh 2 -o",
];
const SINGLE_FILE_WRITERS: &[&str] = WRITERS.split_at(7).0;
const NOBODY: u32 = 65534;

impl Folder {
    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put_with_mode(&self, name: &str, mode: u32) {
        let _ = fs::remove_file(self.at(name));
        self.put(name, b"old");
        fs::set_permissions(self.at(name), Permissions::from_mode(mode)).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.at(name)).unwrap()
    }

    fn is_roots(&self) -> bool {
        self.0.path().metadata().unwrap().uid() == 0
    }
}

#[test]
fn a_replaced_file_keeps_its_mode_and_owner() {
    let folder = Folder::with("linear-sin-linear");
    for writer in WRITERS {
        let (argument, name) = if writer.starts_with("shard") { (".", "rank-1.pt2") } else { ("out", "out") };
        for mode in [0o600, 0o666, 0o750] {
            folder.put_with_mode(name, mode);
            if folder.is_roots() {
                chown(folder.at(name), Some(NOBODY), Some(NOBODY)).unwrap();
            }
            let access = || folder.at(name).metadata().map(|own| (own.mode(), own.uid(), own.gid())).unwrap();
            let before = access();
            folder.ok(&format!("{writer} {argument}"));
            assert_eq!(access(), before, "{writer}");
            assert_ne!(folder.read(name), b"old");
        }
    }
}

#[test]
fn links_are_written_through_also_in_chains_that_lead_to_nothing() {
    for writer in WRITERS {
        let folder = Folder::with("linear-sin-linear");
        fs::create_dir(folder.at("inner")).unwrap();
        symlink("inner/second", folder.at("first")).unwrap();
        symlink("../real", folder.at("inner/second")).unwrap();
        for _ in ["dangling", "existing"] {
            folder.ok(&format!("{writer} first"));
            assert!(folder.at("first").is_symlink() && folder.at("inner/second").is_symlink(), "{writer}");
            assert!(folder.at("real").exists(), "{writer}");
        }
        symlink("loop", folder.at("loop")).unwrap();
        let (status, message) = folder.depute(&format!("{writer} loop"));
        assert!(status == 1 && message.contains("symbolic links") && folder.at("loop").is_symlink(), "{message}");
    }
}

#[test]
fn stdout_gets_the_file_alone_whether_it_is_a_pipe_or_a_file() {
    let folder = Folder::with("linear-sin-linear");
    for writer in SINGLE_FILE_WRITERS {
        folder.ok(&format!("{writer} plain"));
        let mut command = Command::new(BINARY);
        command.current_dir(&folder.0).args(writer.split(' ')).arg("/dev/stdout");
        assert!(command.output().unwrap().stdout == folder.read("plain"), "{writer}");

        folder.put("log", b"old");
        command.stdout(File::options().append(true).open(folder.at("log")).unwrap()).output().unwrap();
        assert!(folder.read("log") == [b"old", &folder.read("plain")[..]].concat(), "{writer}");
    }
}

#[test]
fn a_named_pipe_is_written_to() {
    let folder = Folder::with("linear-sin-linear");
    assert_eq!(folder.outcome(Command::new("mkfifo").arg("pipe")).0, 0);
    folder.ok("lower model.pt2 -o plain");
    let pipe = folder.at("pipe");
    let reader = std::thread::spawn(|| fs::read(pipe).unwrap());
    folder.ok("lower model.pt2 -o pipe");
    assert!(folder.at("pipe").metadata().unwrap().file_type().is_fifo());
    assert!(reader.join().unwrap() == folder.read("plain"));
}

#[test]
fn a_read_only_file_is_refused() {
    let folder = Folder::with("linear-sin-linear");
    folder.put_with_mode("out", 0o444);
    let mut command = Command::new(BINARY);
    if folder.is_roots() {
        // Root may write to anything, and another user may not reach the built command.
        assert_eq!(folder.outcome(Command::new("cp").args([BINARY, "depute"])).0, 0);
        chown(folder.0.path(), Some(NOBODY), None).unwrap();
        command = Command::new(folder.at("depute"));
        command.uid(NOBODY);
    }
    let (status, message) = folder.outcome(command.args(["lower", "model.pt2", "-o", "out"]));
    assert!(status == 1 && message.contains("out: Permission denied"), "{message}");
    assert_eq!(folder.read("out"), b"old");
}

#[test]
fn what_a_kill_leaves_of_a_private_file_is_private() {
    let folder = Folder::with("convolutions");
    folder.put_with_mode("out", 0o600);
    let script = "umask 0; ulimit -c 0; ulimit -f 1; exec \"$0\" lower model.pt2 -o out";
    assert_eq!(folder.outcome(Command::new("sh").args(["-c", script, BINARY])).0, -1);
    let mut entries = fs::read_dir(&folder.0).unwrap().map(Result::unwrap);
    let left = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(".depute")).unwrap();
    assert_eq!(left.metadata().unwrap().mode() & 0o777, 0o600);
}
