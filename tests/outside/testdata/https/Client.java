import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** Each argument is "URL,TRACEPARENT,UPLOAD_SIZE", and gets one line. */
public class Client {
    public static void main(String[] calls) throws InterruptedException {
        var client = HttpClient.newHttpClient();
        for (var call : calls) {
            var parts = call.split(",");
            var request = HttpRequest.newBuilder(URI.create(parts[0]))
                    .header("traceparent", parts[1])
                    .POST(HttpRequest.BodyPublishers.ofByteArray(new byte[Integer.parseInt(parts[2])]))
                    .build();
            try {
                var response = client.send(request, HttpResponse.BodyHandlers.ofString());
                System.out.println(response.statusCode() + " " + response.body().strip());
            } catch (IOException error) {
                System.err.println(error);
                System.out.println("error");
            }
        }
    }
}
