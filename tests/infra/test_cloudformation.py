import ast
from fnmatch import fnmatchcase
from pathlib import Path

import cfnlint.api
import pytest

from lake import Lake
from tests.support.aws import REGION, first_deliveries
from tests.support.fault_proxy import FaultProxy
from tests.support.gateway import Gateway
from tests.support.tickerplant import DATE, RunningTickerplant, trades

TEMPLATE = (Path(__file__).parents[2] / "infra/cloudformation/tickgate.yaml").read_text()
ACCOUNT = "123456789012"  # moto's


def deploy(aws, name, **parameters):
    """The new stack's outputs."""
    given = [{"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()]
    stacks = aws.client("cloudformation")
    stacks.create_stack(StackName=name, TemplateBody=TEMPLATE, Parameters=given, Capabilities=["CAPABILITY_NAMED_IAM"])
    (stack,) = stacks.describe_stacks(StackName=name)["Stacks"]
    assert stack["StackStatus"] == "CREATE_COMPLETE"
    return {output["OutputKey"]: output.get("OutputValue") for output in stack["Outputs"]}


@pytest.fixture(scope="module")
def stack(aws):
    return deploy(aws, "tickgate", DatabricksExternalId="their-id")


def grants(aws, role_arn):
    """Each (action, resource pattern) that a deployed role allows."""
    iam, role = aws.client("iam"), role_arn.rpartition("/")[2]
    assert not iam.list_attached_role_policies(RoleName=role)["AttachedPolicies"]
    names = iam.list_role_policies(RoleName=role)["PolicyNames"]
    documents = [iam.get_role_policy(RoleName=role, PolicyName=name)["PolicyDocument"] for name in names]
    # moto keeps a template's inline policy as Python's text for it.
    statements = [statement for document in documents for statement in ast.literal_eval(document)["Statement"]]
    assert all(statement["Effect"] == "Allow" and "Condition" not in statement for statement in statements)
    return {(action, statement["Resource"]) for statement in statements for action in statement["Action"]}


def arn_of(call):
    is_kinesis = call.action.startswith("kinesis:")
    return (
        f"arn:aws:kinesis:{REGION}:{ACCOUNT}:stream/{call.resource}" if is_kinesis else f"arn:aws:s3:::{call.resource}"
    )


def test_the_template_passes_cfn_lint():
    assert cfnlint.api.lint(TEMPLATE, regions=[REGION]) == []


def test_the_bucket_is_private_and_both_stores_are_encrypted(aws, stack):
    bucket = stack["LakeUri"].split("/")[2]
    encryption = aws.client("s3").get_bucket_encryption(Bucket=bucket)["ServerSideEncryptionConfiguration"]
    assert encryption["Rules"][0]["ApplyServerSideEncryptionByDefault"]["SSEAlgorithm"] == "AES256"
    # moto does not apply the rest, so it is read from the template.
    resources = cfnlint.decode.cfn_yaml.loads(TEMPLATE)["Resources"]
    assert list(resources["Bucket"]["Properties"]["PublicAccessBlockConfiguration"].values()) == [True] * 4
    assert resources["Bucket"]["DeletionPolicy"] == "Retain"
    assert resources["Stream"]["Properties"]["StreamEncryption"]["EncryptionType"] == "KMS"


def test_databricks_may_only_read_and_only_with_its_external_id(aws, stack):
    verbs = {action.partition(":")[2] for action, _ in grants(aws, stack["DatabricksRoleArn"])}
    assert {verb for verb in verbs if not verb.startswith(("Get", "List"))} == {"AssumeRole"}
    assert ("sts:AssumeRole", stack["DatabricksRoleArn"]) in grants(aws, stack["DatabricksRoleArn"])
    trust = aws.client("iam").get_role(RoleName="tickgate-databricks")["Role"]["AssumeRolePolicyDocument"]
    assert [each["Condition"]["StringEquals"] for each in trust["Statement"]] == [{"sts:ExternalId": "their-id"}] * 2


def test_by_default_nobody_outside_the_account_gets_a_role(aws):
    outputs = deploy(aws, "plain", StreamName="plain", GatewayRunsOn="eks")
    roles = [role for role in aws.client("iam").list_roles()["Roles"] if role["RoleName"].startswith("plain")]
    assert [role["Arn"] for role in roles] == [outputs["GatewayRoleArn"]]
    (trusted,) = roles[0]["AssumeRolePolicyDocument"]["Statement"]
    assert trusted["Principal"] == {"Service": "pods.eks.amazonaws.com"}


def test_the_gateway_runs_on_the_stack_and_uses_exactly_its_role(aws, stack, tmp_path):
    with FaultProxy(aws.url) as proxy, RunningTickerplant(tmp_path / "tplog") as plant:
        lake = {"uri": stack["LakeUri"], "storage_options": proxy.storage_options}
        kinesis = {"stream": stack["Stream"], "endpoint_url": proxy.url}
        with Gateway(tmp_path, plant.address, lake=lake, kinesis=kinesis) as gateway:
            gateway.reading_options = aws.storage_options  # so that the proxy sees only the gateway's calls
            gateway.start().wait_until_live()
            for first in (0, 100):
                plant.publish("trade", trades(first, 100))
                gateway.wait_for_rows(first + 100)
            plant.end_of_day()
            gateway.wait_until_sealed(DATE)
            gateway.stop()
        # The daemon's upkeep, as if a week had passed: it deletes the files that sealing replaced.
        retention = {"delta.deletedFileRetentionDuration": "interval 1 millisecond"}
        gateway.delta("trade").alter.set_table_properties(retention)
        Lake(**lake).ticks("trade", "UTC").upkeep()

    sizes = list(range(1, 201))
    assert gateway.sizes() == sizes
    assert sorted(tick["size"] for tick in first_deliveries(aws.read_rows(stack["Stream"], "trade"))) == sizes
    assert aws.read_rows(stack["Stream"], "trade_1m")

    allowed, made = grants(aws, stack["GatewayRoleArn"]), {(call.action, arn_of(call)) for call in proxy.calls}
    assert {action for action, _ in made} == {action for action, _ in allowed}
    assert [call for call in made if not any(call[0] == a and fnmatchcase(call[1], arns) for a, arns in allowed)] == []
