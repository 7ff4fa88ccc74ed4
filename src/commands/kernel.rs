//! `vramscope kernel`: installs a Jupyter kernel that runs under the tracer.

use std::{
    env, fs,
    io::{self, Write},
    path::{self, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{model::text::printable, os::private_file::refuse_anothers};

/// Prints an `Installed`. ipykernel's own spec says what this version supports, such as debugging and encryption.
const DESCRIBE: &str = "
import glob, importlib.util, json, sys, ipykernel
spec, logos = {'language': 'python'}, []
if hasattr(ipykernel, '__path__') and importlib.util.find_spec('ipykernel.kernelspec'):
    from ipykernel import kernelspec
    spec, logos = kernelspec.get_kernel_dict(), glob.glob(glob.escape(kernelspec.RESOURCES) + '/logo-*')
print(json.dumps({'python': sys.executable, 'spec': spec, 'logos': logos}))
";

#[derive(Deserialize)]
struct Installed {
    python: String,
    spec: Map<String, Value>,
    logos: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct Args {
    /// The Python that has ipykernel and your packages
    #[arg(long, default_value = "python3", value_name = "PROGRAM")]
    python: PathBuf,
    /// The kernel's name, for keeping one for each environment
    #[arg(long, default_value = "vramscope", value_parser = kernel_name)]
    name: String,
    /// Replace a kernel of that name
    #[arg(long)]
    force: bool,
}

fn kernel_name(name: &str) -> Result<String, String> {
    let allowed = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    allowed.then(|| name.to_ascii_lowercase()).ok_or_else(|| "Jupyter allows letters, digits, `.`, `_` and `-`".into())
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    // The interpreter names itself: a shim or a name on PATH may mean another one where the server runs.
    let asked = Command::new(&args.python).args(["-c", DESCRIBE]).output();
    let shown = args.python.display();
    let answer = asked.with_context(|| format!("cannot run {shown}; name an interpreter with --python"))?;
    ensure!(answer.status.success(), "{shown} has no ipykernel; install it with `{shown} -m pip install ipykernel`");
    let described = serde_json::from_str(String::from_utf8_lossy(&answer.stdout).lines().last().unwrap_or_default());
    let Installed { python, mut spec, logos } =
        described.with_context(|| format!("{shown} is not a Python interpreter"))?;

    let folder = data_folder()?.join("kernels").join(&args.name);
    let file = folder.join("kernel.json");
    if file.exists() && !args.force {
        bail!("{} exists; choose another --name, or add --force", file.display());
    }
    refuse_anothers(&folder).with_context(|| {
        format!("will not write {} as root; run this as its user, or set JUPYTER_DATA_DIR", folder.display())
    })?;
    let title = format!("Python ({})", args.name);
    let vramscope = env::current_exe()?.to_string_lossy().into_owned();
    let argv =
        json!([vramscope, "run", "--no-tui", "--", python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]);
    spec.extend([("argv".into(), argv), ("display_name".into(), title.as_str().into())]);
    let written = fs::create_dir_all(&folder).and_then(|()| fs::write(&file, format!("{:#}\n", Value::Object(spec))));
    written.with_context(|| format!("cannot write {}", file.display()))?;
    for logo in logos {
        // Not `fs::copy`, which would keep a read-only mode and so stop the next `--force`.
        let copied =
            fs::read(&logo).and_then(|bytes| fs::write(folder.join(logo.file_name().unwrap_or_default()), bytes));
        if let Err(error) = copied {
            log::warn!("cannot copy {}: {error}", logo.display());
        }
    }
    let mut out = io::stdout();
    writeln!(out, "Installed {}", printable(&file.to_string_lossy()))?;
    writeln!(out, "Choose the kernel \"{title}\" in your notebook, then run `vramscope` in a terminal.")?;
    Ok(ExitCode::SUCCESS)
}

/// By Jupyter's rules, which take a relative path too.
fn data_folder() -> anyhow::Result<PathBuf> {
    let named = |variable| env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    let data = || named("XDG_DATA_HOME").or_else(|| Some(named("HOME")?.join(".local/share")));
    let folder = named("JUPYTER_DATA_DIR").or_else(|| Some(data()?.join("jupyter")));
    Ok(path::absolute(folder.context("HOME is not set; set JUPYTER_DATA_DIR to Jupyter's data folder")?)?)
}
