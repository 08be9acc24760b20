"""What a job's script mounts into its container."""

from support.launches import freeze
from support.studies import Project, tiny_bert, tiny_glue

from makelm.launch.containers.runtime import Container, Image
from makelm.launch.job_script import job_script
from makelm.launch.profile import read_profile
from makelm.launch.site import JobEnvironment, Site
from makelm.store.store import Store


def test_the_local_model_beneath_two_adapters_and_the_files_that_it_links_to(tmp_path):
    project = Project(tmp_path, pretrain={"bert": tiny_bert()}, finetune={"glue": tiny_glue()})
    launch, jobs = freeze(project)
    job = next(job for job in jobs if job.rule == "finetune_glue")
    upper = Store(project.workdir).path(job.steps[0].inputs["model"])
    lower, model, blobs = project.workdir / "lower", tmp_path / "snapshot", tmp_path / "blobs"
    for folder in (upper, lower, model, blobs):
        folder.mkdir(parents=True)
    (blobs / "1f").touch()
    (model / "model.safetensors").symlink_to(blobs / "1f")
    (lower / "base").symlink_to(model)

    def mounted():
        place = JobEnvironment(
            [], Container(runtime="docker", image="a"), Image("sha256:1", "sha256:1")
        )
        script = job_script(Site(read_profile(None), place, place), launch, job, submitted=False)
        return [str(folder) in script for folder in (model, blobs)]

    assert mounted() == [False, False]
    (upper / "base").symlink_to(lower)
    assert mounted() == [True, True]
