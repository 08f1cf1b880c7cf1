using System.Text;
using System.Text.Json.Nodes;

namespace Bundles;

/// <summary>Whether a case's outcome follows from the contract's text or from a decision in docs/bundles.md.</summary>
enum Basis { Contract, Decision }

sealed class VectorSet(string directory, int seed)
{
    readonly JsonArray cases = [];

    public void Add(string name, Basis basis, string about, Action<Case> script)
    {
        var run = new Case(directory, name, $"t{seed}-{name}", Convert.ToInt32(Producer.Sha256($"{seed}/{name}")[..7], 16));
        script(run);
        cases.Add(new JsonObject
        {
            ["name"] = name, ["tenant_id"] = run.Tenant, ["basis"] = basis.ToString().ToLowerInvariant(), ["about"] = about, ["steps"] = run.Steps,
        });
    }

    public int Save()
    {
        var index = new JsonObject
        {
            ["origin"] = "An independent .NET reading of the asset-inventory-sync.v1 contract; not StellaOps's own vectors.",
            ["how"] = "Apply each case's files in order to an empty store. stored_events and states describe the whole tenant after the step. "
                + "step is the contract step that refuses, or_step another that is as right; code and reason only explain. "
                + "basis is decision where the outcome rests on docs/bundles.md rather than on the contract's text.",
            ["seed"] = seed,
            ["cases"] = cases,
        };
        File.WriteAllText(Path.Combine(directory, "cases.json"), Producer.Layout(index, Dialect.Relaxed, "\n"));
        File.WriteAllText(Path.Combine(directory, ".gitattributes"), "*.json -text\n");
        return cases.Count;
    }
}

/// <summary>One case. Each step states its intended outcome, and generation fails if the verifier and store disagree.</summary>
sealed class Case(string directory, string name, string tenant, int seed) : Producer(tenant, seed)
{
    readonly Store store = new();

    public JsonArray Steps { get; } = [];

    public void Applies(JsonObject bundle, int appended, int skipped = 0) => Applies(CanonicalText(bundle), appended, skipped);

    public void Applies(string text, int appended, int skipped = 0) => Run(Encoding.UTF8.GetBytes(text), $"{appended}/{skipped}", null);

    public void Refuses(JsonObject bundle, string code, int? orStep = null) => Refuses(CanonicalText(bundle), code, orStep);

    public void Refuses(string text, string code, int? orStep = null) => Run(Encoding.UTF8.GetBytes(text), code, orStep);

    public void Refuses(byte[] file, string code) => Run(file, code, null);

    /// <summary>A new asset's chain of the given length.</summary>
    public (Asset Asset, JsonObject[] Events) Chain(int length)
    {
        var asset = NewAsset();
        var events = new JsonObject[length];
        for (var i = 0; i < length; i++) events[i] = Event(asset, i == 0 ? null : events[i - 1]);
        return (asset, events);
    }

    public JsonObject Genesis(JsonObject? with = null, string? at = null) => Event(NewAsset(), at: at, with: with);

    /// <summary>Makes events until one's hash sorts after (or before) the other's.</summary>
    public static JsonObject Sorting(bool after, JsonObject other, Func<JsonObject> make)
    {
        while (true)
            if (make() is var e && (string.CompareOrdinal(e.Text("event_hash"), other.Text("event_hash")) > 0) == after) return e;
    }

    public static JsonObject Json(string text) => JsonNode.Parse(text)!.AsObject();

    void Run(byte[] file, string intended, int? orStep)
    {
        var fileName = $"{name}.{Steps.Count + 1}.json";
        File.WriteAllBytes(Path.Combine(directory, fileName), file);
        var step = new JsonObject { ["file"] = fileName };
        string actual;
        try
        {
            var bundle = Verifier.Verify(file);
            var appended = store.Apply(bundle);
            var skipped = bundle.Events.Length - appended.Count;
            actual = $"{appended.Count}/{skipped}";
            step["outcome"] = "applied";
            step["dialect"] = bundle.Dialect.Name;
            step["bundle_id"] = bundle.BundleId;
            step["bundle_hash"] = bundle.BundleHash;
            step["appended"] = appended.Count;
            step["skipped"] = skipped;
            step["appended_event_ids"] = new JsonArray([.. appended.Select(e => (JsonNode)e.EventId)]);
        }
        catch (Refusal refusal)
        {
            actual = refusal.Code;
            step["outcome"] = "refused";
            step["step"] = refusal.Step;
            if (orStep is not null) step["or_step"] = orStep;
            step["code"] = refusal.Code;
            step["reason"] = refusal.Message;
            step["store_unchanged"] = true;
        }
        if (actual != intended) throw new InvalidOperationException($"{fileName}: intended {intended}, got {actual}");
        step["stored_events"] = store.Count;
        step["states"] = new JsonArray([.. store.Heads.Select(e => new JsonObject
        {
            ["asset_id"] = e.AssetId, ["event_hash"] = e.EventHash, ["payload_hash"] = e.PayloadHash, ["tombstone"] = e.Tombstone,
        })]);
        Steps.Add(step);
    }
}
